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
        work_(threads_),
        sums_(grid_, threads_),
        dots_(grid_.columns.count() * layer.m),
        row_norms_(grid_.columns.count() * layer.m),
        bias_sums_(layer.m),
        output_sums_(layer.k > 1 ? layer.k * layer.m : 0) {}

  void run() {
    if (needs_rows_ || targets_.hidden_bias.wanted() || targets_.output_weight.wanted()) {
      run_tasks(grid_.count(), threads_, [&](Index task, int thread) {
        run_task(task / grid_.columns.count(), task % grid_.columns.count(), sums_[thread],
                 work_[thread]);
      });
      run_tasks(grid_.rows.count(), threads_for(64.0 * layer_.m * layer_.k, threads_),
                [&](Index block, int) { finish_neurons(grid_.rows[block]); });
    }
    if (targets_.output_bias.wanted()) finish_output_bias();
  }

 private:
  void run_task(Index block, Index chunk, Block sums, BackwardWorkspace& work) {
    const Range neurons = grid_.rows[block];
    const Range columns{first_column_ + grid_.columns[chunk].begin, grid_.columns[chunk].size};
    const Range weights{columns.begin, std::min(columns.end(), layer_.d) - columns.begin};
    const bool has_bias = columns.end() > layer_.d;

    if (layer_.k == 1) {
      sum_masked(neurons, columns, weights, sums, work);
    } else {
      if (chunk == 0 && targets_.output_weight.wanted()) sum_outputs(neurons, sums, work);
      if (needs_product_)
        sum_dense(neurons, columns, sums, work);
      else if (has_bias && targets_.hidden_bias.wanted())
        sum_dense(neurons, {layer_.d, 1}, {sums.data + weights.size, sums.stride}, work);
    }
    for (Index r = 0; r < neurons.size; ++r) {
      if (needs_rows_) finish_row(neurons.begin + r, weights, chunk, sums[r]);
      if (has_bias && (layer_.k == 1 || targets_.hidden_bias.wanted()))
        bias_sums_[neurons.begin + r] = sums[r][weights.size];
    }
  }

  void sum_masked(Range neurons, Range columns, Range weights, Block sums,
                  BackwardWorkspace& work) const {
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
      if (chunk + 1 == chunks.count() && weights.size > 0) {
        const auto fetch = [&](const float* array) {
          prefetcher.add(array + neurons.begin * layer_.d + weights.begin, neurons.size,
                         weights.size, layer_.d);
        };
        fetch(layer_.hidden_weight);
        targets_.hidden_weight.for_each_array(fetch);
      }
      work.masked.run({batch_.x, layer_.d}, batch_.grad_y, samples, columns, neurons.size, sums,
                      chunk > 0, prefetcher);
    }
  }

  void sum_dense(Range neurons, Range columns, Block sums, BackwardWorkspace& work) const {
    const Blocks chunks(batch_.n, kDenseTerms, kWord);
    for (Index chunk = 0; chunk < chunks.count(); ++chunk) {
      const Range samples = chunks[chunk];
      const Block hidden = work.hidden_gradient(layer_, batch_, neurons, samples);
      pack({batch_.x, layer_.d}, samples, columns, work.packed);
      multiply({hidden.data, hidden.stride, 1}, neurons.size,
               Right::packed(work.packed, samples.size), columns.size, samples.size, sums,
               chunk > 0);
    }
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
  Buffer<BackwardWorkspace> work_;
  BlockSums sums_;
  Buffer<float> dots_, row_norms_;  // (column blocks, m): shares of W.G and of |W|_1
  Buffer<float> bias_sums_;         // (m): h
  Buffer<float> output_sums_;       // (k, m)
};

}  // namespace pathnet
