// Cache lines to fetch for later, during a loop that leaves memory idle.
//
// A core has only 10 to 24 fetches in flight, and a burst of more stalls it. So a short inner
// loop asks for one line at each turn.
#pragma once

#include "simd.h"

namespace pathnet {

class Prefetcher {
 public:
  // Adds `rows` runs of `count` floats, `stride` apart. Every array has the same geometry.
  void add(In first, Index rows, Index count, Index stride) {
    arrays_[array_count_++] = first;
    rows_ = count > 0 ? rows : 0, lines_ = ceil_div(count, kLine), stride_ = stride;
  }

  bool done() const { return left_ == 0 && rows_ == 0; }
  Index array_count() const { return array_count_; }

  PATHNET_INLINE void fetch_line() {
    if (__builtin_expect(left_ == 0, false) && !start_run()) return;
    prefetch<1>(at_);
    at_ = at_ + kLine, --left_;
  }

  // Fetches this many lines for each array.
  PATHNET_INLINE void advance(Index lines) {
    for (Index wanted = lines * array_count_; wanted > 0 && (left_ > 0 || start_run());) {
      const Index count = std::min(wanted, left_);
      for (Index i = 0; i < count; ++i) prefetch<1>(at_ + i * kLine);
      at_ = at_ + count * kLine, left_ -= count, wanted -= count;
    }
  }

 private:
  PATHNET_INLINE bool start_run() {
    if (rows_ == 0) return false;
    at_ = arrays_[array_] + row_, left_ = lines_;
    if (++array_ == array_count_) array_ = 0, row_ += stride_, --rows_;
    return true;
  }

  Array<In, 3> arrays_ = {};
  In at_ = {};
  int array_count_ = 0, array_ = 0;
  Index rows_ = 0, lines_ = 0, stride_ = 0, row_ = 0, left_ = 0;
};

}  // namespace pathnet
