// How the backward matmuls divide their result among the threads.
#pragma once

#include <numeric>

#include "operands.h"
#include "primitives/tasks.h"

namespace pathnet {

constexpr int kMostRows = 768;
constexpr Index kMostSums = 5 << 18;  // of a block, so that it stays in L3

// An odd number of cache lines between rows spreads a slice over all the cache's sets.
constexpr Index stride_for(Index columns) { return round_up(columns, 2 * kLine) + kLine; }

inline int backward_threads(const Call& call) {
  return threads_for(1.0 * (call.n + 32) * call.layer.m * (call.layer.d + kLine), call.threads);
}

// Blocks of a (rows, columns) result, and for each thread room for the sums of one.
//
// Tall blocks share the work on each column, and whole rows stream from memory up to twice as fast
// as parts of them. So the threads divide the rows, and the columns only if the rows are few.
class Grid {
 public:
  Grid(Index row_count, Index column_count, const CacheBlocks& blocks, int threads)
      : columns(Blocks(column_count, blocks.columns, kLine)
                    .at_least(ceil_div(threads, ceil_div(row_count, kTallEnough)))),
        rows(row_blocks(row_count, blocks.rows, columns, threads)),
        threads(threads),
        stride_(stride_for(columns.largest())),
        sums_(rows.largest() * stride_, threads) {}

  // Calls body(rows, index of the columns' block, sums, thread) for each block. The sums have
  // whole words of rows.
  template <class Body>
  void run(Body body) const {
    run_tasks(rows.count() * columns.count(), threads, [&](Index task, int thread) {
      const Range own = rows[task / columns.count()];
      const Index column_block = task % columns.count();
      body(own, column_block,
           padded(sums_[thread], round_up(own.size, kWord), columns[column_block].size, stride_),
           thread);
    });
  }

  const Blocks columns, rows;
  const int threads;

 private:
  static constexpr Index kTallEnough = 256;

  // Each thread gets equally many blocks.
  static Blocks row_blocks(Index count, Index most, const Blocks& columns, Index threads) {
    const Blocks blocks(count, std::min(most, round_up(kMostSums / columns.largest(), kWord)),
                        kWord);
    return blocks.at_least(round_up(blocks.count(), threads / std::gcd(threads, columns.count())));
  }

  const Index stride_;
  PerThread<float> sums_;
};

}  // namespace pathnet
