// Every parameter's gradient of <g, y> + p * norm, handed to its Target.
//
// One output, with G = M^T (g * x) and h = M^T g:
//   dW = a G + p |a| sign(W)     dc = a h + p |a| sign(c)
//   da = W.G + c h + p sign(a) (|W|_1 + |c|)      (ReLU is homogeneous: no activation is needed)
// Several outputs: G and h are products with the hidden gradient, a becomes 1, |a| becomes
// |A|_1, and W.G + c h becomes g^T times the activations.
//
// A task owns a block of neurons and columns. It sums G over all samples in the cache, and then
// streams over the weights once. A second, small pass finishes c and A, whose old values every
// task needs.
#pragma once

#include "backward.h"
#include "sparse_product.h"
#include "target.h"

namespace pathnet {

class WeightBackward {
 public:
  // `grad_norm` is p, or null if the norm was not used.
  WeightBackward(const Layer& layer, const Batch& batch, const float* grad_norm,
                 const Targets& targets, int threads)
      : layer_(layer),
        batch_(batch),
        penalised_(grad_norm),
        p_(grad_norm ? *grad_norm : 0),
        targets_(targets),
        needs_product_(targets.hidden_weight.wanted() ||
                       (layer.k == 1 && targets.output_weight.wanted())),
        needs_rows_(needs_product_ || (penalised_ && targets.output_weight.wanted())),
        threads_(threads_for(1.0 * (batch.n + 32) * layer.m * (layer.d + kSlice), threads)),
        first_column_(needs_rows_ ? 0 : layer.d),
        grid_(layer.m, layer.d + 1 - first_column_, layer.k == 1 ? kLongColumns : kShortColumns,
              threads_),
        sparse_(sparse_products(skips_zeros(), threads_, grid_.columns.largest(), kDenseTerms)),
        work_(threads_),
        sums_(grid_, threads_),
        dots_(grid_.columns.count() * layer.m),
        row_norms_(grid_.columns.count() * layer.m),
        bias_sums_(layer.m),
        output_sums_(layer.k > 1 ? layer.k * layer.m : 0) {}

  void run() {
    if (needs_rows_ || targets_.hidden_bias.wanted() || targets_.output_weight.wanted()) {
      run_tasks(grid_.count(), threads_, [&](Index task, int thread) {
        run_task(task / grid_.columns.count(), task % grid_.columns.count(), thread);
      });
      run_tasks(grid_.rows.count(), threads_for(64.0 * layer_.m * layer_.k, threads_),
                [&](Index block, int) { finish_neurons(grid_.rows[block]); });
    }
    if (targets_.output_bias.wanted()) finish_output_bias();
  }

 private:
  // One output's masked sum already does a quarter of a product's work, and gains nothing.
  // A nonzero costs more than in the forward, since its list runs down a column of x.
  bool skips_zeros() const {
    return layer_.k > 1 && needs_product_ &&
           skipping_zeros_pays(1.25 * density(batch_.x, batch_.n, layer_.d), grid_.rows.largest(),
                               std::min(layer_.d, grid_.columns.largest()),
                               std::min(batch_.n, kDenseTerms));
  }

  void run_task(Index block, Index chunk, int thread) {
    const Block sums = sums_[thread];
    BackwardWorkspace& work = work_[thread];
    const Range neurons = grid_.rows[block];
    const Range columns{first_column_ + grid_.columns[chunk].begin, grid_.columns[chunk].size};
    const Range weights{columns.begin, std::min(columns.end(), layer_.d) - columns.begin};
    const bool has_bias = columns.end() > layer_.d;

    if (layer_.k == 1) {
      sum_masked(neurons, columns, sums, work);
    } else {
      if (chunk == 0 && targets_.output_weight.wanted()) sum_outputs(neurons, sums, work);
      if (needs_product_)
        sum_products(neurons, columns, sums, thread);
      else if (has_bias && targets_.hidden_bias.wanted())
        sum_products(neurons, {layer_.d, 1}, {sums.data + weights.size, sums.stride}, thread);
    }
    for (Index r = 0; r < neurons.size; ++r) {
      if (needs_rows_) finish_row(neurons.begin + r, weights, chunk, sums[r]);
      if (has_bias && (layer_.k == 1 || targets_.hidden_bias.wanted()))
        bias_sums_[neurons.begin + r] = sums[r][weights.size];
    }
  }

  // What finish_row will touch. It is fetched during the product's last chunk of samples.
  Prefetcher rows_to_finish(Range neurons, Range columns) const {
    const Index d = layer_.d, count = std::min(columns.end(), d) - columns.begin;
    Prefetcher prefetcher;
    const auto fetch = [&](const float* array) {
      prefetcher.add(array + neurons.begin * d + columns.begin, neurons.size, count, d);
    };
    if (count > 0) {
      fetch(layer_.hidden_weight);
      targets_.hidden_weight.for_each_array(fetch);
    }
    return prefetcher;
  }

  void sum_masked(Range neurons, Range columns, Block sums, BackwardWorkspace& work) const {
    const Blocks chunks(batch_.n, kTableTerms, kGroup);
    Prefetcher prefetcher;
    for (Index chunk = 0; chunk < chunks.count(); ++chunk) {
      const Range samples = chunks[chunk];
      for (Index i = samples.begin; i < samples.end(); i += kGroup) {
        const std::uint16_t* words = batch_.saved.mask(i, neurons.begin);
        std::uint8_t codes[kMostRows] = {};
        const int shift = i % kWord;
        for (Index r = 0; r < neurons.size; ++r)
          codes[r] = (words[r] >> shift) % kSubsets * MaskedSum::kEncode;
        work.masked.choose((i - samples.begin) / kGroup, codes, neurons.size);
      }
      if (chunk + 1 == chunks.count()) prefetcher = rows_to_finish(neurons, columns);
      work.masked.run({batch_.x, layer_.d}, batch_.grad_y, samples, columns, neurons.size, sums,
                      chunk > 0, prefetcher);
    }
  }

  void sum_products(Range neurons, Range columns, Block sums, int thread) {
    BackwardWorkspace& work = work_[thread];
    const Blocks chunks(batch_.n, kDenseTerms, kWord);
    for (Index chunk = 0; chunk < chunks.count(); ++chunk) {
      const Range samples = chunks[chunk];
      const Block hidden = work.hidden_gradient(layer_, batch_, neurons, samples);
      Prefetcher later =
          chunk + 1 == chunks.count() ? rows_to_finish(neurons, columns) : Prefetcher();
      const Index done = sparse_.empty()
                             ? 0
                             : multiply_sparse(sparse_[thread], hidden, neurons.size, samples,
                                               columns, sums, chunk > 0, later);
      if (done == neurons.size) continue;
      pack({batch_.x, layer_.d}, samples, columns, work.packed);
      multiply({hidden[done], hidden.stride, 1}, neurons.size - done,
               Right::packed(work.packed, samples.size), columns.size, samples.size,
               {sums[done], sums.stride}, chunk > 0, &later);
    }
  }

  // Returns how many rows it did: all, unless some are not finite.
  Index multiply_sparse(SparseProduct& product, Block hidden, Index rows, Range samples,
                        Range columns, Block sums, bool accumulate, Prefetcher& later) const {
    const Index d = layer_.d, inputs = d - columns.begin;
    const float* x = batch_.x + samples.begin * d + columns.begin;
    product.set_right(columns.size, samples.size,
                      [=](Index i, Index c) { return c < inputs ? x[i * d + c] : 1; });
    for (Index r = 0; r < rows; r += kSparseRows)
      if (!product.run(hidden[r], hidden.stride, std::min<Index>(kSparseRows, rows - r), 0,
                       {sums[r], sums.stride}, accumulate, &later))
        return r;
    return rows;
  }

  // g^T times the activations, into output_sums_.
  void sum_outputs(Range neurons, Block sums, BackwardWorkspace& work) const {
    const Index k = layer_.k;
    for (Index j = 0; j < k; ++j)
      std::fill_n(&output_sums_[j * layer_.m + neurons.begin], neurons.size, 0.0f);
    // Two levels of sums keep the rounding error of a long batch small.
    for (Index first = 0; first < batch_.n; first += 32 * kWord) {
      for (Index i = first; i < std::min(batch_.n, first + 32 * kWord); i += kWord) {
        const Range samples{i, std::min<Index>(kWord, batch_.n - i)};
        pack({batch_.grad_y, k}, samples, {0, k}, work.packed);
        multiply({batch_.saved.activations(i, neurons.begin), kWord, 1}, neurons.size,
                 Right::packed(work.packed, samples.size), k, samples.size, sums, i > first);
      }
      for (Index j = 0; j < k; ++j)
        for (Index r = 0; r < neurons.size; ++r)
          output_sums_[j * layer_.m + neurons.begin + r] += sums[r][j];
    }
  }

  void finish_row(Index neuron, Range columns, Index chunk, const float* sums) const {
    const Target target = targets_.hidden_weight;  // a copy, which no store below can alias
    const bool has_sums = needs_product_;
    float outgoing = 0;
    for (Index j = 0; penalised_ && j < layer_.k; ++j)
      outgoing += std::abs(layer_.output_weight[j * layer_.m + neuron]);
    const Vec scale = splat(layer_.k == 1 ? layer_.output_weight[neuron] : 1);
    const Vec pull = splat(p_ * outgoing);
    const Index offset = neuron * layer_.d + columns.begin;
    const float* row = layer_.hidden_weight + offset;

    Vec dot{}, norm{};
    const auto finish = [&](Index c, Vec sum, Index count) __attribute__((always_inline)) {
      const Vec weight = load(row + c, count);
      dot += weight * sum;
      norm += magnitude(weight);
      target.put(offset + c, scale * sum + times_sign(pull, weight), count);
    };
    Index c = 0;
    for (; c + kLanes <= columns.size; c += kLanes)
      finish(c, has_sums ? load(sums + c) : Vec{}, kLanes);
    if (const Index left = columns.size - c)
      finish(c, has_sums ? load(sums + c, left) : Vec{}, left);
    dots_[chunk * layer_.m + neuron] = sum_lanes(dot);
    row_norms_[chunk * layer_.m + neuron] = sum_lanes(norm);
  }

  void finish_neurons(Range neurons) const {
    const Index m = layer_.m, k = layer_.k;
    for (Index at = neurons.begin; at < neurons.end(); at += kLanes) {
      const Index count = neurons.end() - at;
      const Vec bias = layer_.hidden_bias ? load(layer_.hidden_bias + at, count) : Vec{};
      Vec dot{}, incoming = magnitude(bias), outgoing{};
      for (Index chunk = 0; needs_rows_ && chunk < grid_.columns.count(); ++chunk) {
        dot += load(&dots_[chunk * m + at], count);
        incoming += load(&row_norms_[chunk * m + at], count);
      }
      const Vec scale = k == 1 ? load(layer_.output_weight + at, count) : splat(1);
      for (Index j = 0; j < k; ++j) {
        const Vec weight = load(layer_.output_weight + j * m + at, count);
        if (penalised_) outgoing += magnitude(weight);
        if (!targets_.output_weight.wanted()) continue;
        Vec gradient = k == 1 ? dot + bias * load(&bias_sums_[at], count)
                              : load(&output_sums_[j * m + at], count);
        if (penalised_) gradient += times_sign(p_ * incoming, weight);
        targets_.output_weight.put(j * m + at, gradient, count);
      }
      if (targets_.hidden_bias.wanted())
        targets_.hidden_bias.put(
            at, scale * load(&bias_sums_[at], count) + times_sign(p_ * outgoing, bias), count);
    }
  }

  void finish_output_bias() const {
    double sums[kMostOutputs] = {};
    for (Index i = 0; i < batch_.n; ++i)
      for (Index j = 0; j < layer_.k; ++j) sums[j] += batch_.grad_y[i * layer_.k + j];
    for (Index j = 0; j < layer_.k; ++j)
      targets_.output_bias.put(j, splat(static_cast<float>(sums[j])), 1);
  }

  const Layer layer_;
  const Batch batch_;
  const bool penalised_;
  const float p_;
  const Targets targets_;
  const bool needs_product_;  // G
  const bool needs_rows_;     // a pass over the hidden weights
  const int threads_;
  const Index first_column_;  // of x with its column of ones
  const Grid grid_;
  std::vector<SparseProduct> sparse_;
  Buffer<BackwardWorkspace> work_;
  BlockSums sums_;
  Buffer<float> dots_, row_norms_;  // (column blocks, m): shares of W.G and of |W|_1
  Buffer<float> bias_sums_;         // (m): h
  Buffer<float> output_sums_;       // (k, m)
};

}  // namespace pathnet
