// Cache lines to fetch for later, during a loop that leaves memory idle.
//
// A core has only 10 to 24 fetches in flight, and a burst of more stalls it. So a loop asks for a
// few lines at each turn.
#pragma once

#include "simd.h"

namespace pathnet {

class Prefetcher {
 public:
  Prefetcher() = default;

  // `rows` runs of `count` floats, `stride` apart. They may lie anywhere.
  Prefetcher(In first, Index rows, Index count, Index stride)
      : row_(first), rows_(rows), lines_(ceil_div(count, kLine)), stride_(stride) {}

  // Spreads the lines over this many calls of `advance`.
  void spread(Index turns) { pace_ = ceil_div(rows_ * lines_, turns); }

  PATHNET_INLINE void advance() {
    for (Index i = 0; i < pace_ && rows_ > 0; ++i) {
      prefetch<2>(row_ + line_ * kLine);
      if (++line_ == lines_) line_ = 0, row_ = row_ + stride_, --rows_;
    }
  }

 private:
  In row_ = {};
  Index rows_ = 0, lines_ = 0, stride_ = 0, line_ = 0, pace_ = 0;
};

}  // namespace pathnet
