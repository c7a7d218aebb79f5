// The parameters' gradients for one output, with G = M^T (g * x) and h = M^T g:
//
//   dW = a G     dc = a h     da = W.G + c h     (ReLU is homogeneous: no activation is needed)
//
// A task owns a block of neurons and columns. It sums G over all samples in the cache, and then
// streams over the weights once. The masked sum does a quarter of a product's work, so skipping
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
        end_(call, update, update.hidden_weight.wanted() || update.output_weight.wanted(),
             most_rows(call), call.tiles.long_columns),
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
  // More rows share each table. But a short batch is bound by memory, and a block of the longest
  // rows, with its weights and their state, would not stay in the cache.
  static Index most_rows(const Call& call) {
    const bool halves = call.n <= 4 * kTableTerms && call.layer.d >= call.tiles.long_columns;
    return halves ? round_up(call.tiles.rows / 2, kWord) : call.tiles.rows;
  }

  void sum(Range neurons, Index chunk, Block sums, MaskedSum& masked) const {
    const Blocks batches(call_.n, kTableTerms, kGroup);
    Prefetcher prefetcher;
    for (Index batch = 0; batch < batches.count(); ++batch) {
      const Range samples = batches[batch];
      for (Index i = samples.begin; i < samples.end(); i += kGroup) {
        const auto words = saved_.words(i, neurons.begin);
        Array<std::uint8_t, kMostRows> codes = {};
        const int shift = i % kWord;
        for (Index r = 0; r < neurons.size; ++r)
          codes[r] = (words[r] >> shift) % kSubsets * MaskedSum::kEncode;
        masked.choose((i - samples.begin) / kGroup, codes.get(), neurons.size);
      }
      if (batch + 1 == batches.count()) prefetcher = end_.rows_to_finish(neurons, chunk);
      masked.run({call_.x, call_.layer.d}, grad_y_, samples, end_.columns(chunk), neurons.size,
                 sums, batch > 0, prefetcher);
    }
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
