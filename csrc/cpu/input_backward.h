// dx = ((g A) * M) W, which for one output is g * (M (a * W)).
//
// A task owns a block of samples and columns, and sums over all neurons.
#pragma once

#include "backward.h"

namespace pathnet {

class InputBackward {
 public:
  InputBackward(const Layer& layer, const Batch& batch, int threads)
      : layer_(layer),
        batch_(batch),
        threads_(threads_for(1.0 * (batch.n + 32) * layer.m * (layer.d + kSlice), threads)),
        grid_(batch.n, layer.d, kShortColumns, threads_),
        work_(threads_),
        sums_(grid_, threads_) {}

  void run(float* grad_x) {
    run_tasks(grid_.count(), threads_, [&](Index task, int thread) {
      const Range samples = grid_.rows[task / grid_.columns.count()];
      const Range columns = grid_.columns[task % grid_.columns.count()];
      const Block sums = sums_[thread];
      if (layer_.k == 1)
        sum_masked(samples, columns, sums, work_[thread]);
      else
        sum_dense(samples, columns, sums, work_[thread]);
      for (Index r = 0; r < samples.size; ++r) {
        const float scale = layer_.k == 1 ? batch_.grad_y[samples.begin + r] : 1;
        float* row = grad_x + (samples.begin + r) * layer_.d + columns.begin;
        for (Index c = 0; c < columns.size; c += kLanes)
          store(row + c, scale * load(sums[r] + c), columns.size - c);
      }
    });
  }

 private:
  void sum_masked(Range samples, Range columns, Block sums, BackwardWorkspace& work) const {
    const Blocks chunks(layer_.m, kTableTerms, kGroup);
    for (Index chunk = 0; chunk < chunks.count(); ++chunk) {
      const Range neurons = chunks[chunk];
      for (Index first = neurons.begin; first < neurons.end(); first += kGroup) {
        std::uint8_t codes[kMostRows];
        transpose_mask(samples, {first, std::min<Index>(kGroup, neurons.end() - first)}, codes);
        work.masked.choose((first - neurons.begin) / kGroup, codes, samples.size);
      }
      Prefetcher prefetcher;
      if (chunk + 1 < chunks.count())
        prefetcher.add(layer_.hidden_weight + neurons.end() * layer_.d + columns.begin,
                       chunks[chunk + 1].size, columns.size, layer_.d);
      work.masked.run({layer_.hidden_weight, layer_.d}, layer_.output_weight, neurons, columns,
                      samples.size, sums, chunk > 0, prefetcher);
    }
  }

  // For each sample, the subset of a group of neurons that is active.
  void transpose_mask(Range samples, Range group, std::uint8_t* subsets) const {
    using Words = std::uint16_t __attribute__((vector_size(2 * kWord)));
    using Bytes = std::uint8_t __attribute__((vector_size(kWord)));
    const Words bit{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    for (Index i = 0; i < samples.size; i += kWord) {
      const std::uint16_t* words = batch_.saved.mask(samples.begin + i, group.begin);
      Words codes{};
      for (Index t = 0; t < group.size; ++t) {
        const std::uint16_t word = words[t], code = MaskedSum::kEncode << t;
        codes |= (Words)((bit & word) == bit) & code;
      }
      const Bytes bytes = __builtin_convertvector(codes, Bytes);
      std::memcpy(subsets + i, &bytes, sizeof bytes);
    }
  }

  void sum_dense(Range samples, Range columns, Block sums, BackwardWorkspace& work) const {
    const Blocks chunks(layer_.m, kDenseTerms / kTileRows * kTileRows, kTileRows);
    for (Index chunk = 0; chunk < chunks.count(); ++chunk) {
      const Range neurons = chunks[chunk];
      const Block hidden = work.hidden_gradient(layer_, batch_, neurons, samples);
      pack({layer_.hidden_weight, layer_.d}, neurons, columns, work.packed);
      multiply({hidden.data, 1, hidden.stride}, samples.size,
               Right::packed(work.packed, neurons.size), columns.size, neurons.size, sums,
               chunk > 0);
    }
  }

  const Layer layer_;
  const Batch batch_;
  const int threads_;
  const Grid grid_;
  Buffer<BackwardWorkspace> work_;
  BlockSums sums_;
};

}  // namespace pathnet
