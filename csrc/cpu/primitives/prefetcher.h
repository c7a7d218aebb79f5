// Cache lines to fetch for later, a few at each turn of a loop that leaves memory idle.
#pragma once

#include "simd.h"

namespace pathnet {

class Prefetcher {
 public:
  // Adds `rows` runs of `count` floats, `stride` apart. Every array has the same geometry.
  void add(In first, Index rows, Index count, Index stride) {
    arrays_[array_count_++] = first;
    rows_ = rows, count_ = count, stride_ = stride;
  }

  PATHNET_INLINE void advance(Index lines) {
    for (Index i = 0; i < lines && rows_ > 0; ++i) {
      for (int a = 0; a < array_count_; ++a) prefetch<1>(arrays_[a] + row_ + column_);
      if ((column_ += kLine) >= count_) column_ = 0, row_ += stride_, --rows_;
    }
  }

 private:
  Array<In, 3> arrays_ = {};
  int array_count_ = 0;
  Index rows_ = 0, count_ = 0, stride_ = 0, row_ = 0, column_ = 0;
};

}  // namespace pathnet
