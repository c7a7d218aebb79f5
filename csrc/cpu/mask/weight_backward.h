// The parameters' gradients for one output, with G = M^T (g * x) and h = M^T g:
//
//   dW = a G     dc = a h     da = W.G + c h     (ReLU is homogeneous: no activation is needed)
//
// A task owns a block of neurons and columns. It sums G over all samples in the cache, and then
// streams over the weights once. The masked sum does a fifth of a product's work, so skipping
// zero inputs would gain nothing.
#pragma once

#include "../epilogue.h"
#include "masked_sum.h"
#include "saved.h"

namespace pathnet::mask {

template <class Rule>
class WeightBackward {
 public:
  WeightBackward(const Call& call, In grad_y, const Update<Rule>& update)
      : call_(call),
        saved_(call),
        grad_y_(grad_y),
        end_(call, update, update.hidden_weight.wanted() || update.output_weight.wanted()),
        masked_(end_.grid().threads),
        dots_(end_.grid().columns.count() * call.layer.m) {}

  bool skips_zeros() const { return false; }

  void run() const {
    end_.begin();
    if (end_.needs_rows() || end_.update().hidden_bias.wanted()) {
      end_.grid().run([&](Range neurons, Index chunk, Block sums, int thread) {
        sum(neurons, chunk, sums, masked_[thread]);
        finish_rows(neurons, chunk, sums);
      });
      finish_neurons();
    }
    end_.finish_output_bias(grad_y_, call_.n);
  }

 private:
  void sum(Range neurons, Index chunk, Block sums, MaskedSum& masked) const {
    masked.run(
        {{call_.x, call_.layer.d}, grad_y_, call_.n, neurons.size, end_.columns(chunk), sums},
        [&](Range group, auto codes) { encode(group, neurons, codes); });
  }

  // A group of samples may lie in two words.
  void encode(Range group, Range neurons, Ptr<std::uint8_t> codes) const {
    const auto low = saved_.words(group.begin, neurons.begin);
    const auto high = saved_.words(group.end() - 1, neurons.begin);
    const int shift = group.begin % kWord, kept = (1 << group.size) - 1;
    for (Index r = 0; r < neurons.size; ++r)
      codes[r] = ((low[r] | std::uint32_t{high[r]} << kWord) >> shift & kept) * MaskedSum::kEncode;
  }

  void finish_rows(Range neurons, Index chunk, Block sums) const {
    const Weights& layer = call_.layer;
    end_.finish_rows(neurons, chunk, sums, [&](Index neuron, In row) {
      dots_[chunk * layer.m + neuron] =
          end_.finish_row(neuron, chunk, layer.output_weight[neuron], row);
    });
  }

  void finish_neurons() const {
    const Weights& layer = call_.layer;
    const In h = end_.bias_sums();
    end_.finish_neurons(
        [&](Index at, Index count) {
          return load(layer.output_weight + at, count) * load(h + at, count);
        },
        [&](Index, Index at, Index count) {
          Vec dot{};
          for (Index chunk = 0; chunk < end_.grid().columns.count(); ++chunk)
            dot += load(dots_.get() + chunk * layer.m + at, count);
          const Vec bias = layer.hidden_bias ? load(layer.hidden_bias + at, count) : Vec{};
          return dot + bias * load(h + at, count);
        });
  }

  const Call call_;
  const Saved saved_;
  const In grad_y_;
  const Epilogue<Rule> end_;
  Buffer<MaskedSum> masked_;  // for each thread
  Buffer<float> dots_;        // (column blocks, m): parts of W.G
};

}  // namespace pathnet::mask
