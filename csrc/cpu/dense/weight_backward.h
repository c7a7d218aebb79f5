// The parameters' gradients, with the hidden gradient H = (g A) * M:
//
//   dW = H^T x     dc = H^T 1     dA = g^T times the activations
//
// A task owns a block of neurons and columns. It sums dW over all samples in the cache, and
// finishes each strip of rows as its sums end, while that strip's weights are fetched.
// Where x is mostly zeros, the product skips them.
#pragma once

#include "../epilogue.h"
#include "../primitives/zero_skipping.h"
#include "hidden_gradient.h"

namespace pathnet::dense {

// Two levels of sums keep the rounding error of dA small, in a long batch.
constexpr Index kShortSum = 32 * kWord;

constexpr Index kFewOutputs = 32;
constexpr Index kStripRows = 2 * kTileRows;

template <class Rule>
class WeightBackward {
 public:
  WeightBackward(const Call& call, In grad_y, const Update<Rule>& update)
      : call_(call),
        saved_(call),
        grad_y_(grad_y),
        end_(call, update, update.hidden_weight.wanted(),
             round_up(call.tiles.rows / widening(call), kWord),
             call.tiles.columns * widening(call)),
        batches_(call.n, kTerms, kWord),
        hidden_gradient_(grid().rows.largest(), batches_.largest(), call.layer.k, grid().threads),
        packed_(packed_size(std::max(grid().columns.largest(), call.layer.k), batches_.largest()),
                grid().threads),
        skipping_(skipping_products(skipping_pays(), grid().threads, grid().columns.largest(),
                                    batches_.largest())),
        output_sums_(call.layer.k * pitch()) {}

  bool skips_zeros() const { return !skipping_.empty(); }

  void run() {
    end_.begin();
    const Update<Rule>& update = end_.update();
    if (end_.needs_rows() || update.hidden_bias.wanted() || update.output_weight.wanted()) {
      grid().run([&](Range neurons, Index chunk, Block sums, int thread) {
        run_task(neurons, chunk, sums, thread);
      });
      end_.finish_neurons([&](Index at, Index count) { return load(end_.bias_sums() + at, count); },
                          [&](Index j, Index at, Index count) {
                            return load(output_sums_.get() + j * pitch() + at, count);
                          });
    }
    end_.finish_output_bias(grad_y_, call_.n);
  }

 private:
  // Each block of columns forms H anew, so with many outputs a block is wider and less tall.
  static Index widening(const Call& call) { return call.layer.k > kFewOutputs ? 2 : 1; }

  const Grid& grid() const { return end_.grid(); }
  Index pitch() const { return stride_for(call_.layer.m); }

  // A nonzero costs more than in the forward, since its list runs down a column of x.
  bool skipping_pays() const {
    const Index n = call_.n, d = call_.layer.d;
    return end_.update().hidden_weight.wanted() &&
           skipping_zeros_pays(1.25 * density(call_.x, n, d, call_.density), grid().rows.largest(),
                               std::min(d, grid().columns.largest()), std::min(n, kTerms));
  }

  void run_task(Range neurons, Index chunk, Block sums, int thread) {
    const Update<Rule>& update = end_.update();
    const Range columns = end_.columns(chunk);
    const bool bias = end_.weight_columns(chunk).size < columns.size && update.hidden_bias.wanted();
    if (chunk == 0 && update.output_weight.wanted()) sum_outputs(neurons, sums, packed_[thread]);
    if (!end_.needs_rows() && !bias) return;
    for (Index batch = 0; batch < batches_.count(); ++batch)
      add_batch(batch, neurons, chunk, sums, thread);
  }

  void add_batch(Index batch, Range neurons, Index chunk, Block sums, int thread) {
    const Range samples = batches_[batch], columns = end_.columns(chunk);
    const bool last = batch + 1 == batches_.count();
    const Block hidden = hidden_gradient_(call_.layer, saved_, grad_y_, neurons, samples, thread);
    Index done = 0;
    // Goes on, `step` rows at a time, until product(left, rows, out, prefetcher) returns false.
    const auto by_strips = [&](Index step, auto product) {
      while (done < neurons.size) {
        const Range rows{neurons.begin + done, std::min(step, neurons.size - done)};
        const Block out{sums[batches_.count() > 1 ? done : 0], sums.stride};
        Prefetcher later = last ? end_.rows_to_finish(rows, chunk) : Prefetcher();
        if (!product(hidden[done], rows.size, out, &later)) return;
        if (last) finish_rows(rows, chunk, out);
        done += rows.size;
      }
    };
    if (skips_zeros()) {
      list_nonzeros(skipping_[thread], samples, columns);
      by_strips(kSkipRows, [&](In left, Index rows, Block out, Prefetcher* later) {
        return skipping_[thread].run(left, hidden.stride, rows, 0, out, batch > 0, later);
      });
      if (done == neurons.size) return;  // or else a row is not finite
    }
    pack({call_.x, call_.layer.d}, samples, columns, packed_[thread]);
    by_strips(kStripRows, [&](In left, Index rows, Block out, Prefetcher* later) {
      multiply({left, hidden.stride, 1}, rows, Right::packed(packed_[thread], samples.size),
               columns.size, samples.size, out, batch > 0, later);
      return true;
    });
  }

  void finish_rows(Range neurons, Index chunk, Block sums) const {
    end_.finish_rows(neurons, chunk, sums,
                     [&](Index neuron, In row) { end_.finish_row(neuron, chunk, 1, row); });
  }

  void list_nonzeros(SkippingProduct& product, Range samples, Range columns) const {
    const Index d = call_.layer.d, inputs = d - columns.begin;
    const In x = call_.x + samples.begin * d + columns.begin;
    product.set_right(columns.size, samples.size,
                      [=](Index i, Index c) { return c < inputs ? x[i * d + c] : 1; });
  }

  void sum_outputs(Range neurons, Block sums, Out packed) const {
    const Index n = call_.n, k = call_.layer.k;
    for (Index first = 0; first < n; first += kShortSum) {
      for (Index i = first; i < std::min(n, first + kShortSum); i += kWord) {
        const Range samples{i, std::min<Index>(kWord, n - i)};
        pack({grad_y_, k}, samples, {0, k}, packed);
        multiply({saved_.activations(i, neurons.begin), kWord, 1}, neurons.size,
                 Right::packed(packed, samples.size), k, samples.size, sums, i > first);
      }
      transpose(sums.data, sums.stride, neurons.size, k,
                {output_sums_.get() + neurons.begin, pitch()}, first > 0);
    }
  }

  const Call call_;
  const Saved saved_;
  const In grad_y_;
  const Epilogue<Rule> end_;
  const Blocks batches_;
  const HiddenGradient hidden_gradient_;
  PerThread<float> packed_;
  std::vector<SkippingProduct> skipping_;
  Buffer<float> output_sums_;  // (k, pitch)
};

}  // namespace pathnet::dense
