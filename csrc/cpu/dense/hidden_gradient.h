// The hidden gradient H = (g A) * M, a block at a time. Each tile of g A is masked in registers.
#pragma once

#include "../backward.h"
#include "../primitives/listed_matmul.h"
#include "saved.h"

namespace pathnet::dense {

using Matmul = AdaptiveMatmul<kMostRows>;

// A square of this many samples and neurons stays in L1.
constexpr Index kSquare = kListTerms;

// Room for a square of activations, or of H.
struct Square {
  Block view(Index rows, Index columns) { return padded(room.get(), rows, columns, kSquare); }

  Array<float, kSquare * kSquare> room;
};

// out = left * right, and zero where activations(row, column) is not active.
template <class Activations>
PATHNET_INLINE void masked_matmul(Left left, ConstBlock right, Block out, Prefetcher& later,
                                  Activations activations) {
  for_each_tile(left, right.columns, later,
                [&](auto vecs, const Strip& strip, Range rows, Range columns) PATHNET_INLINED {
                  Tile<vecs> tile = multiply_tile<vecs>(strip, right.columns_in(columns));
                  const Block to = out.part(rows, columns);
                  for_each_sum(tile, rows.size, [&](int r, int c, Vec sum) PATHNET_INLINED {
                    const Vec activation = load(activations(rows.begin + r, columns.begin + c));
                    store(to[r] + c, where_active(activation, sum));
                  });
                });
}

// Writes H to `out` as (samples, neurons), for at most kSquare neurons. `output_weights` has their
// columns of A, and `activations` is laid out as `out`, which may overwrite it.
PATHNET_NOINLINE inline void hidden_by_sample(ConstBlock grad_y, ConstBlock output_weights,
                                              ConstBlock activations, Block out,
                                              Prefetcher& later) {
  Array<float, kMostOutputs * kSquare> room;
  const Block right = padded(room.get(), output_weights.rows, output_weights.columns, kSquare);
  copy(output_weights, right);
  masked_matmul(Left::plain(grad_y), right, out, later,
                [&](Index r, Index c) PATHNET_INLINED { return activations[r] + c; });
}

// Writes H to `out` as (neurons, samples), for at most kSquare samples.
PATHNET_NOINLINE inline void hidden_by_neuron(ConstBlock grad_y, ConstBlock output_weights,
                                              Saved saved, Range neurons, Range samples,
                                              Block out) {
  Array<float, kMostOutputs * kSquare> room;
  const Block right = padded(room.get(), grad_y.columns, samples.size, kSquare);
  transpose(grad_y.rows_in(samples), right);
  Prefetcher nothing;
  masked_matmul(Left::transposed(output_weights.columns_in(neurons)), right, out, nothing,
                [&](Index r, Index c) PATHNET_INLINED {
                  return saved.activations(samples.begin + c, neurons.begin + r);
                });
}

}  // namespace pathnet::dense
