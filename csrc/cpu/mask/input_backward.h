// dx = s g * (M (a * W)), for one output.
//
// A task owns a block of samples and columns, and sums over all neurons.
#pragma once

#include "masked_sum.h"
#include "saved.h"

namespace pathnet::mask {

// For each sample, the subset of a group of neurons that is active.
inline void transpose_mask(const Saved& saved, Range samples, Range group,
                           Ptr<std::uint8_t> subsets) {
  using Words = std::uint16_t __attribute__((vector_size(2 * kWord)));
  using Bytes = std::uint8_t __attribute__((vector_size(kWord)));
  const Words bit{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  for (Index i = 0; i < samples.size; i += kWord) {
    const auto words = saved.words(samples.begin + i, group.begin);
    Words codes{};
    for (Index t = 0; t < group.size; ++t) {
      const std::uint16_t word = words[t], code = MaskedSum::kEncode << t;
      codes |= (Words)((bit & word) == bit) & code;
    }
    const Bytes bytes = __builtin_convertvector(codes, Bytes);
    std::memcpy(reach(subsets + i, kWord), &bytes, kWord);
  }
}

inline void input_backward(const Call& call, const Saved& saved, In grad_y, Out grad_x) {
  const Weights& layer = call.layer;
  const Grid grid(call.n, layer.d, call.tiles, backward_threads(call));
  const Buffer<MaskedSum> masked(grid.threads);
  grid.run([&](Range samples, Index chunk, Block sums, int thread) {
    const Range columns = grid.columns[chunk];
    masked[thread].run(
        {{layer.hidden_weight, layer.d}, layer.output_weight, layer.m, samples.size, columns, sums},
        [&](Range group, auto codes) { transpose_mask(saved, samples, group, codes); });
    for (Index r = 0; r < samples.size; ++r) {
      const float g = layer.output_scale * grad_y[samples.begin + r];
      const Out row = grad_x + (samples.begin + r) * layer.d + columns.begin;
      for (Index c = 0; c < columns.size; c += kLanes)
        store(row + c, g * load(sums[r] + c), columns.size - c);
    }
  });
}

}  // namespace pathnet::mask
