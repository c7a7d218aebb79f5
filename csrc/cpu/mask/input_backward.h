// dx = s g * (M (a * W)), for one output.
//
// A task owns a block of samples and columns, and sums over all neurons.
#pragma once

#include "masked_sum.h"
#include "saved.h"

namespace pathnet::mask {

// For each sample of a word, the subset of a group of neurons that is active.
PATHNET_INLINE Words active_neurons(const Saved& saved, Index first_sample, Range group) {
  const Words bit{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  const auto words = saved.words(first_sample, group.begin);
  Words subsets{};
  for (Index t = 0; t < group.size; ++t) {
    const std::uint16_t word = words[t], member = 1 << t;
    subsets |= (Words)((bit & word) == bit) & member;
  }
  return subsets;
}

inline void input_backward(const Call& call, const Saved& saved, ConstBlock grad_y, Block grad_x) {
  const Weights& layer = call.layer;
  const Grid grid(call.n, layer.d, call.blocks, backward_threads(call));
  const Buffer<MaskedSum> masked(grid.threads);
  grid.run([&](Range samples, Index column_block, Block sums, int thread) {
    const Range columns = grid.columns[column_block];
    masked[thread].run({{layer.hidden_matrix()}, layer.output_weight, samples.size, columns, sums},
                       [saved, first = samples.begin](Range neurons, Range rows) PATHNET_INLINED {
                         return active_neurons(saved, first + rows.begin, neurons);
                       });
    for (Index r = 0; r < samples.size; ++r) {
      const float g = layer.output_scale * grad_y[samples.begin + r][0];
      const Out row = grad_x.part(samples, columns)[r];
      for (Index c = 0; c < columns.size; c += kLanes)
        store(row + c, g * load(sums[r] + c), columns.size - c);
    }
  });
}

}  // namespace pathnet::mask
