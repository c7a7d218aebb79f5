// The dense route, for up to kMostOutputs outputs. Its forward saves the activations, as
// (ceil(n / 16), m, 16) floats.
#pragma once

#include "../operands.h"
#include "../primitives/product.h"

namespace pathnet::dense {

class Saved {
 public:
  explicit Saved(const Call& call)
      : values_(bounded(static_cast<float*>(call.saved), floats(call.n, call.layer.m))),
        m_(call.layer.m) {}

  static Index floats(Index n, Index m) { return round_up(n, kWord) * m; }

  Out activations(Index sample, Index neuron) const {
    return values_ + (sample / kWord * m_ + neuron) * kWord + sample % kWord;
  }

  // The forward's epilogue: saves relu(z + c), and adds A relu(z + c) to y.
  void finish_forward(const Weights& layer, Range neurons, Range samples, Block z, Block y) const {
    for (Index i = 0; i < z.stride; i += kLanes) {
      const Out kept = values_ ? activations(samples.begin + i, neurons.begin) : values_;
      for (Index r = 0; r < neurons.size; ++r) {
        const Vec value = i < samples.size ? load(z[r] + i) + layer.bias(neurons.begin + r) : Vec{};
        const Vec activation = where_active(value, value);
        store(z[r] + i, activation);
        if (kept) store(kept + r * kWord, activation);
      }
    }
    multiply({layer.output_weight + neurons.begin, layer.m, 1}, layer.k,
             Right::plain(z.data, z.stride), samples.size, neurons.size, y, true);
  }

 private:
  Out values_;
  Index m_;
};

}  // namespace pathnet::dense
