// The parameters' gradients, with the hidden gradient H = (g A) * M:
//
//   dW = H^T x     dc = H^T 1     dA = g^T times the activations
//
// A task owns a block of neurons and columns. It sums dW over all samples in the cache, and then
// streams over the weights once. Where x is mostly zeros, the product skips them.
#pragma once

#include "../epilogue.h"
#include "../primitives/zero_skipping.h"
#include "hidden_gradient.h"

namespace pathnet::dense {

// Two levels of sums keep the rounding error of dA small, in a long batch.
constexpr Index kShortSum = 32 * kWord;

template <class Rule>
class WeightBackward {
 public:
  WeightBackward(const Call& call, In grad_y, const Update<Rule>& update)
      : call_(call),
        saved_(call),
        grad_y_(grad_y),
        end_(call, update, update.hidden_weight.wanted(), call.tiles.rows, call.tiles.columns),
        batches_(call.n, kTerms, kWord),
        hidden_gradient_(grid().rows.largest(), batches_.largest(), call.layer.k, grid().threads),
        packed_(packed_size(std::max(grid().columns.largest(), call.layer.k), batches_.largest()),
                grid().threads),
        skipping_(skipping_products(skipping_pays(), grid().threads, grid().columns.largest(),
                                    batches_.largest())),
        bias_sums_(call.layer.m),
        output_sums_(call.layer.k * call.layer.m) {}

  bool skips_zeros() const { return !skipping_.empty(); }

  void run() {
    end_.begin();
    const Update<Rule>& update = end_.update();
    if (end_.needs_rows() || update.hidden_bias.wanted() || update.output_weight.wanted()) {
      grid().run([&](Range neurons, Index chunk, Block sums, int thread) {
        run_task(neurons, chunk, sums, thread);
      });
      end_.finish_neurons([&](Index at, Index count) { return load(bias_sums_.get() + at, count); },
                          [&](Index j, Index at, Index count) {
                            return load(output_sums_.get() + j * call_.layer.m + at, count);
                          });
    }
    end_.finish_output_bias(grad_y_, call_.n);
  }

 private:
  const Grid& grid() const { return end_.grid(); }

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
    const Index weights = end_.weight_columns(chunk).size;
    const bool bias = weights < columns.size && update.hidden_bias.wanted();

    if (chunk == 0 && update.output_weight.wanted()) sum_outputs(neurons, sums, packed_[thread]);
    if (!end_.needs_rows() && !bias) return;
    sum_products(neurons, columns, sums, end_.rows_to_finish(neurons, chunk), thread);
    for (Index r = 0; r < neurons.size; ++r) {
      if (end_.needs_rows()) end_.finish_row(neurons.begin + r, chunk, 1, sums[r]);
      if (bias) bias_sums_[neurons.begin + r] = sums[r][weights];
    }
  }

  void sum_products(Range neurons, Range columns, Block sums, const Prefetcher& at_end,
                    int thread) {
    for (Index batch = 0; batch < batches_.count(); ++batch) {
      const Range samples = batches_[batch];
      const Block hidden = hidden_gradient_(call_.layer, saved_, grad_y_, neurons, samples, thread);
      Prefetcher later = batch + 1 == batches_.count() ? at_end : Prefetcher();
      const Index done = skips_zeros() ? skip_zeros(skipping_[thread], hidden, neurons.size,
                                                    samples, columns, sums, batch > 0, later)
                                       : 0;
      if (done == neurons.size) continue;
      pack({call_.x, call_.layer.d}, samples, columns, packed_[thread]);
      multiply({hidden[done], hidden.stride, 1}, neurons.size - done,
               Right::packed(packed_[thread], samples.size), columns.size, samples.size,
               {sums[done], sums.stride}, batch > 0, &later);
    }
  }

  // Returns how many rows it did: all, unless some are not finite.
  Index skip_zeros(SkippingProduct& product, Block hidden, Index rows, Range samples, Range columns,
                   Block sums, bool accumulate, Prefetcher& later) const {
    const Index d = call_.layer.d, inputs = d - columns.begin;
    const In x = call_.x + samples.begin * d + columns.begin;
    product.set_right(columns.size, samples.size,
                      [=](Index i, Index c) { return c < inputs ? x[i * d + c] : 1; });
    for (Index r = 0; r < rows; r += kSkipRows)
      if (!product.run(hidden[r], hidden.stride, std::min<Index>(kSkipRows, rows - r), 0,
                       {sums[r], sums.stride}, accumulate, &later))
        return r;
    return rows;
  }

  void sum_outputs(Range neurons, Block sums, Out packed) const {
    const Index n = call_.n, m = call_.layer.m, k = call_.layer.k;
    for (Index j = 0; j < k; ++j) zero(output_sums_.get() + j * m + neurons.begin, neurons.size);
    for (Index first = 0; first < n; first += kShortSum) {
      for (Index i = first; i < std::min(n, first + kShortSum); i += kWord) {
        const Range samples{i, std::min<Index>(kWord, n - i)};
        pack({grad_y_, k}, samples, {0, k}, packed);
        multiply({saved_.activations(i, neurons.begin), kWord, 1}, neurons.size,
                 Right::packed(packed, samples.size), k, samples.size, sums, i > first);
      }
      for (Index j = 0; j < k; ++j)
        for (Index r = 0; r < neurons.size; ++r)
          output_sums_[j * m + neurons.begin + r] += sums[r][j];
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
  Buffer<float> bias_sums_;    // (m)
  Buffer<float> output_sums_;  // (k, m)
};

}  // namespace pathnet::dense
