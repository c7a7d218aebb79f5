// The hidden gradient (g A) * M, a block at a time.
#pragma once

#include "../backward.h"
#include "../primitives/listed_product.h"
#include "saved.h"

namespace pathnet::dense {

using Product = ProductOverNonzeros<kMostRows>;

class HiddenGradient {
 public:
  HiddenGradient(Index most_neurons, Index most_samples, Index k, int threads)
      : packed_(packed_size(most_samples, k), threads),
        out_(round_up(most_neurons, kTileRows) * stride_for(most_samples), threads),
        transposed_(most_samples * stride_for(most_neurons), threads) {}

  // A result stands until this thread's next call.
  Block by_neuron(const Weights& layer, const Saved& saved, In grad_y, Range neurons, Range samples,
                  int thread) const {
    const Block out{out_[thread], stride_for(samples.size)};
    pack_transposed(grad_y + samples.begin * layer.k, samples.size, layer.k, packed_[thread]);
    multiply({layer.output_weight + neurons.begin, 1, layer.m}, neurons.size,
             Right::packed(packed_[thread], layer.k), samples.size, layer.k, out, false);
    for (Index i = 0; i < samples.size; i += kLanes) {
      const In activations = saved.activations(samples.begin + i, neurons.begin);
      for (Index r = 0; r < neurons.size; ++r)
        store(out[r] + i, where_active(load(activations + r * kWord), load(out[r] + i)));
    }
    return out;
  }

  Block by_sample(const Weights& layer, const Saved& saved, In grad_y, Range neurons, Range samples,
                  int thread) const {
    const Block hidden = by_neuron(layer, saved, grad_y, neurons, samples, thread);
    const Block out{transposed_[thread], stride_for(neurons.size)};
    transpose(hidden.data, hidden.stride, neurons.size, samples.size, out);
    return out;
  }

 private:
  PerThread<float> packed_, out_, transposed_;
};

}  // namespace pathnet::dense
