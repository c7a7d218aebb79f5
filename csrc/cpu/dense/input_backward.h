// dx = s ((g A) * M) W, over the active pairs.
//
// A task owns a block of samples and columns, and sums over all neurons.
#pragma once

#include "hidden_gradient.h"

namespace pathnet::dense {

inline void input_backward(const Call& call, const Saved& saved, In grad_y, Out grad_x) {
  const Weights& layer = call.layer;
  const Grid grid(call.n, layer.d, call.tiles, backward_threads(call));
  const Blocks batches(layer.m, kListTerms, kLanes);
  const HiddenGradient hidden_gradient(batches.largest(), grid.rows.largest(), layer.k,
                                       grid.threads);
  const Buffer<Product> products(grid.threads);
  grid.run([&](Range samples, Index chunk, Block sums, int thread) {
    const Range columns = grid.columns[chunk];
    for (Index batch = 0; batch < batches.count(); ++batch) {
      const Range neurons = batches[batch];
      const Block left = hidden_gradient.by_sample(layer, saved, grad_y, neurons, samples, thread);
      products[thread].run(left, samples.size, {layer.hidden_weight, layer.d}, neurons, columns,
                           sums, batch > 0);
    }
    for (Index r = 0; r < samples.size; ++r) {
      const Out row = grad_x + (samples.begin + r) * layer.d + columns.begin;
      for (Index c = 0; c < columns.size; c += kLanes)
        store(row + c, layer.output_scale * load(sums[r] + c), columns.size - c);
    }
  });
}

}  // namespace pathnet::dense
