// How the backward products share out their result among the threads.
#pragma once

#include <numeric>

#include "operands.h"
#include "primitives/product.h"

namespace pathnet {

constexpr int kMostRows = 768;

// An odd number of cache lines between rows spreads a slice over all the cache's sets.
constexpr Index stride_for(Index columns) { return round_up(columns, 2 * kLine) + kLine; }

inline int backward_threads(const Call& call) {
  return threads_for(1.0 * (call.n + 32) * call.layer.m * (call.layer.d + kLine), call.threads);
}

// Blocks of a (rows, columns) result, and for each thread room for the sums of one. Tall blocks
// share the work on each column, so it is the columns that are cut to give every thread a block.
// Otherwise the rows are, until the threads have equally many.
class Grid {
 public:
  Grid(Index row_count, Index most_rows, Index column_count, Index most_columns, int threads)
      : columns(Blocks(column_count, most_columns, kLine)
                    .at_least(ceil_div(threads, ceil_div(row_count, most_rows)))),
        rows(Blocks(row_count, most_rows, kWord)
                 .at_least(round_up(ceil_div(row_count, most_rows),
                                    threads / std::gcd(Index{threads}, columns.count())))),
        threads(threads),
        stride_(stride_for(columns.largest())),
        sums_((rows.largest() + kTileRows - 1) * stride_, threads) {}  // a tile starts on any row

  // Calls body(rows, index of the columns' block, sums, thread) for each block.
  template <class Body>
  void run(Body body) const {
    run_tasks(rows.count() * columns.count(), threads, [&](Index task, int thread) {
      body(rows[task / columns.count()], task % columns.count(), Block{sums_[thread], stride_},
           thread);
    });
  }

  const Blocks columns, rows;
  const int threads;

 private:
  const Index stride_;
  PerThread<float> sums_;
};

}  // namespace pathnet
