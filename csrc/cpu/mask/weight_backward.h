// The parameters' gradients for one output, with G = M^T (g * x) and h = M^T g:
//
//   dW = a G     dc = a h     da = W.G + c h     (ReLU is homogeneous: no activation is needed)
//
// A task owns a block of neurons and columns. It sums G over all samples in the cache, and then
// streams over the weights once. The masked sum does a fifth of a matmul's work, so skipping
// zero inputs would gain nothing.
#pragma once

#include "../epilogue.h"
#include "masked_sum.h"
#include "saved.h"

namespace pathnet::mask {

// For each of at most kWord neurons, the subset of a group of samples at which it is active. The
// group may lie in two words.
PATHNET_INLINE Words active_samples(const Saved& saved, Range group, Range neurons) {
  const auto words_at = [&](Index sample) PATHNET_INLINED {
    Words words{};
    std::memcpy(&words, reach(saved.words(sample, neurons.begin), neurons.size),
                neurons.size * sizeof(std::uint16_t));
    return words;
  };
  prefetch<3>(saved.words(group.begin + 2 * kWord, neurons.begin));
  const int shift = place_in_word(group.begin);
  const Words low = words_at(group.begin) >> shift;
  const Words high = words_at(group.end() - 1) << 1 << (kWord - 1 - shift);
  const std::uint16_t in_group = (1 << group.size) - 1;
  return (low | high) & in_group;
}

template <class Rule>
class WeightBackward {
 public:
  WeightBackward(const Call& call, ConstBlock grad_y, const Update<Rule>& update)
      : call_(call),
        saved_(call),
        grad_y_(grad_y),
        epilogue_(call, update,
                  update.hidden_weight.needs_grad() || update.output_weight.needs_grad()),
        masked_(epilogue_.grid().threads),
        dots_(epilogue_.grid().columns.count() * call.layer.m) {}

  bool skips_zeros() const { return false; }

  void run() const {
    epilogue_.begin();
    if (epilogue_.needs_rows() || epilogue_.update().hidden_bias.needs_grad()) {
      epilogue_.grid().run([&](Range neurons, Index column_block, Block sums, int thread) {
        sum(neurons, column_block, sums, masked_[thread]);
        epilogue_.finish_rows(neurons, column_block, sums, call_.layer.output_weight,
                              dots_.get() + column_block * call_.layer.m);
      });
      finish_neurons();
    }
    epilogue_.finish_output_bias(grad_y_);
  }

 private:
  void sum(Range neurons, Index column_block, Block sums, MaskedSum& masked) const {
    masked.run({{call_.x}, grad_y_.data, neurons.size, epilogue_.columns(column_block), sums},
               [saved = saved_, first = neurons.begin](Range samples, Range rows)
                   PATHNET_INLINED { return active_samples(saved, samples, rows.shifted(first)); });
  }

  void finish_neurons() const {
    const Weights& layer = call_.layer;
    const In h = epilogue_.bias_sums();
    epilogue_.finish_neurons(
        [&](Index at, Index count) {
          return load(layer.output_weight + at, count) * load(h + at, count);
        },
        [&](Index, Index at, Index count) {
          Vec dot{};
          for (Index column_block = 0; column_block < epilogue_.grid().columns.count();
               ++column_block)
            dot += load(dots_.get() + column_block * layer.m + at, count);
          const Vec bias = layer.hidden_bias ? load(layer.hidden_bias + at, count) : Vec{};
          return dot + bias * load(h + at, count);
        });
  }

  const Call call_;
  const Saved saved_;
  const ConstBlock grad_y_;
  const Epilogue<Rule> epilogue_;
  Buffer<MaskedSum> masked_;  // for each thread
  Buffer<float> dots_;        // (column blocks, m): parts of W.G
};

}  // namespace pathnet::mask
