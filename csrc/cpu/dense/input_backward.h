// dx = s H W, over the active pairs. H is the hidden gradient, and s the output scale.
//
// A task owns a block of samples and columns, and sums over all neurons.
#pragma once

#include "hidden_gradient.h"

namespace pathnet::dense {

inline void input_backward(const Call& call, const Saved& saved, ConstBlock grad_y, Block grad_x) {
  const Weights& layer = call.layer;
  const Grid grid(call.n, layer.d, call.blocks, backward_threads(call));
  const Blocks chunks(layer.m, kSquare, kLanes);
  const PerThread<float> hidden_room(grid.rows.largest() * kSquare, grid.threads);
  const Buffer<Matmul> matmuls(grid.threads);
  grid.run([&](Range samples, Index column_block, Block room, int thread) {
    const Range columns = grid.columns[column_block];
    const Block sums = room.rows_in({0, samples.size});
    for (Index chunk = 0; chunk < chunks.count(); ++chunk) {
      const Range neurons = chunks[chunk];
      const Block hidden = padded(hidden_room[thread], samples.size, neurons.size, kSquare);
      for (Index i = 0; i < samples.size; i += kSquare) {
        const Range rows = at_most(kSquare, i, samples.size), own = rows.shifted(samples.begin);
        const Block square = hidden.rows_in(rows);
        Prefetcher later =
            rows.end() < samples.size
                ? saved.prefetcher(own.shifted(kSquare), neurons)
                : saved.prefetcher({samples.begin, kSquare}, neurons.shifted(neurons.size));
        later.spread(tile_count(square.rows, square.columns));
        saved.read_by_sample(own, neurons, square);
        hidden_by_sample(grad_y.rows_in(own), layer.output_matrix().columns_in(neurons), square,
                         square, later);
      }
      matmuls[thread].run(hidden, {layer.hidden_matrix()}, neurons, columns, sums, chunk > 0);
    }
    const Block out = grad_x.part(samples, columns);
    for (Index r = 0; r < out.rows; ++r)
      for (Index c = 0; c < out.columns; c += kLanes)
        store(out[r] + c, layer.output_scale * load(sums[r] + c), out.columns - c);
  });
}

}  // namespace pathnet::dense
