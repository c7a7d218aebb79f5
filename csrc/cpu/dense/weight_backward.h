// The parameters' gradients, with the hidden gradient H = (g A) * M:
//
//   dW = H^T x     dc = H^T 1     dA = g^T times the activations
//
// A task owns a block of neurons and columns. It sums dW over all samples in the cache, and then
// streams over the weights once. The product runs over the nonzeros of H, or over those of x where
// they are the fewer. That gives its transpose.
#pragma once

#include "../epilogue.h"
#include "../primitives/zero_skipping.h"
#include "hidden_gradient.h"

namespace pathnet::dense {

// Two levels of sums keep the rounding error of dA small, in a long batch.
constexpr Index kShortSum = 8 * kListTerms;

template <class Rule>
class WeightBackward {
 public:
  WeightBackward(const Call& call, In grad_y, const Update<Rule>& update)
      : call_(call),
        saved_(call),
        grad_y_(grad_y),
        end_(call, update, update.hidden_weight.wanted()),
        batches_(call.n, kListTerms, kWord),
        skips_zeros_(skipping_pays()),
        hidden_gradient_(grid().rows.largest(), batches_.largest(), call.layer.k, grid().threads),
        products_(grid().threads),
        inputs_(skips_zeros_ * kMostRows * kListTerms, grid().threads),
        transposed_sums_(skips_zeros_ * (grid().columns.largest() + kTileRows) * sums_pitch(),
                         grid().threads),
        seeds_(packed_size(call.layer.k, kWord), grid().threads),
        short_sums_(round_up(grid().rows.largest(), kTileRows) * round_up(call.layer.k, kLanes),
                    grid().threads),
        output_sums_(call.layer.k * pitch()) {}

  bool skips_zeros() const { return skips_zeros_; }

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
  const Grid& grid() const { return end_.grid(); }
  Index pitch() const { return stride_for(call_.layer.m); }
  Index sums_pitch() const { return stride_for(grid().rows.largest()); }

  // Against lists of H in which half of the pairs are active.
  bool skipping_pays() const {
    const Index n = call_.n, d = call_.layer.d, neurons = grid().rows.largest();
    return end_.needs_rows() &&
           skipping_time(density(call_.x, n, d, call_.density), neurons, d, n) + 8.0 / neurons <
               std::min(1.0, listed_time(0.5, batches_.largest(), d));
  }

  void run_task(Range neurons, Index chunk, Block sums, int thread) {
    const Update<Rule>& update = end_.update();
    const Range columns = end_.columns(chunk);
    const bool bias = end_.weight_columns(chunk).size < columns.size && update.hidden_bias.wanted();
    const bool multiplies = end_.needs_rows() || bias;
    const Block transposed{transposed_sums_[thread], sums_pitch()};
    for (Index batch = 0; batch < batches_.count(); ++batch) {
      const Range samples = batches_[batch];
      if (chunk == 0 && update.output_weight.wanted()) sum_outputs(batch, neurons, thread);
      if (skips_zeros_)
        add_over_inputs(samples, neurons, columns, transposed, thread);
      else if (multiplies)
        products_[thread].run(
            hidden_gradient_.by_neuron(call_.layer, saved_, grad_y_, neurons, samples, thread),
            neurons.size, {call_.x, call_.layer.d}, samples, columns, sums, batch > 0);
    }
    if (skips_zeros_)
      transpose(transposed.data, transposed.stride, columns.size, neurons.size, sums);
    if (multiplies)
      end_.finish_rows(neurons, chunk, sums,
                       [&](Index neuron, In row) { end_.finish_row(neuron, chunk, 1, row); });
  }

  void add_over_inputs(Range samples, Range neurons, Range columns, Block sums, int thread) {
    const Index d = call_.layer.d;
    const Block hidden =
        hidden_gradient_.by_sample(call_.layer, saved_, grad_y_, neurons, samples, thread);
    const Block left{inputs_[thread], kListTerms};
    const Blocks parts(columns.size, kMostRows, kLine);
    for (Index part = 0; part < parts.count(); ++part) {
      const auto [offset, size] = parts[part];
      const Index first = columns.begin + offset, inputs = std::min(size, d - first);
      transpose(call_.x + samples.begin * d + first, d, samples.size, inputs, left);
      if (inputs < size) std::fill_n(reach(left[inputs], samples.size), samples.size, 1.0f);
      products_[thread].run(left, size, {hidden.data, hidden.stride}, {0, samples.size},
                            {0, neurons.size}, {sums[offset], sums.stride}, samples.begin > 0);
    }
  }

  void sum_outputs(Index batch, Range neurons, int thread) const {
    constexpr Index kBatches = kShortSum / kListTerms;
    const Index k = call_.layer.k;
    const Range samples = batches_[batch];
    const Block sums{short_sums_[thread], round_up(k, kLanes)};
    for (Index i = samples.begin; i < samples.end(); i += kWord) {
      const Range word{i, std::min<Index>(kWord, samples.end() - i)};
      pack({grad_y_, k}, word, {0, k}, seeds_[thread]);
      multiply({saved_.activations(i, neurons.begin), kWord, 1}, neurons.size,
               Right::packed(seeds_[thread], word.size), k, word.size, sums,
               i > samples.begin || batch % kBatches);
    }
    if ((batch + 1) % kBatches == 0 || batch + 1 == batches_.count())
      transpose(sums.data, sums.stride, neurons.size, k,
                {output_sums_.get() + neurons.begin, pitch()}, batch >= kBatches);
  }

  const Call call_;
  const Saved saved_;
  const In grad_y_;
  const Epilogue<Rule> end_;
  const Blocks batches_;
  const bool skips_zeros_;
  const HiddenGradient hidden_gradient_;
  Buffer<Product> products_;                   // for each thread
  PerThread<float> inputs_, transposed_sums_;  // (columns, samples) and (columns, neurons)
  PerThread<float> seeds_, short_sums_;        // of dA
  Buffer<float> output_sums_;                  // (k, pitch)
};

}  // namespace pathnet::dense
