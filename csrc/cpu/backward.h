// What the weights' and the input's backward share: their arguments, tiling and scratch memory.
//
// With M the mask of active neurons, both are products with the hidden gradient (g A) * M. For
// one output it is never formed: the products are masked sums.
#pragma once

#include "masked_sum.h"
#include "saved.h"

namespace pathnet {

struct Batch {
  const float* x;       // (n, d)
  const float* grad_y;  // (n, k)
  Saved saved;
  Index n;
};

// Long blocks suit a task that streams over the weights, since memory likes long runs. Short
// ones keep the sums, or a packed operand, in L2.
constexpr Index kLongColumns = 4096, kShortColumns = 416;
constexpr Index kDenseTerms = 128;

// A grid of blocks over a (rows, columns) result, with enough of them to occupy the threads.
struct Grid {
  Grid(Index row_count, Index column_count, Index most_columns, int threads)
      : columns(Blocks(column_count, most_columns, kSlice)
                    .at_least(ceil_div(threads, ceil_div(row_count, kMostRows)))),
        rows(Blocks(row_count, kMostRows, kWord)
                 .at_least(ceil_div(threads, std::max<Index>(columns.count(), 1)))) {}

  Index count() const { return rows.count() * columns.count(); }

  const Blocks columns, rows;
};

// An odd number of cache lines between rows spreads a slice over all the cache's sets.
constexpr Index stride_for(Index columns) { return round_up(columns, 2 * kLine) + kLine; }

// For each thread, room for the sums of any one block of a grid.
class BlockSums {
 public:
  BlockSums(const Grid& grid, int threads)
      : stride_(stride_for(grid.columns.largest())),
        size_((grid.rows.largest() + kTileRows) * stride_),
        data_(threads * size_) {}

  Block operator[](int thread) const { return {data_.get() + thread * size_, stride_}; }

 private:
  const Index stride_, size_;
  Buffer<float> data_;
};

struct alignas(64) BackwardWorkspace {
  // (g A) * M as (neurons, samples), for several outputs.
  Block hidden_gradient(const Layer& layer, const Batch& batch, Range neurons, Range samples) {
    const Block out{hidden_, stride_for(samples.size)};
    pack_transposed(batch.grad_y + samples.begin * layer.k, samples.size, layer.k, packed);
    multiply({layer.output_weight + neurons.begin, 1, layer.m}, neurons.size,
             Right::packed(packed, layer.k), samples.size, layer.k, out, false);
    for (Index i = 0; i < samples.size; i += kLanes) {
      const float* activations = batch.saved.activations(samples.begin + i, neurons.begin);
      for (Index r = 0; r < neurons.size; ++r)
        store(out[r] + i, where_active(load(activations + r * kWord), load(out[r] + i)));
    }
    return out;
  }

  MaskedSum masked;
  float packed[kDenseTerms * round_up(kShortColumns, kPanel)];  // `pack` writes whole panels

 private:
  float hidden_[(kMostRows + kLine) * (kDenseTerms + kLine)];
};

}  // namespace pathnet
