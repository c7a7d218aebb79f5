// Cutting work into tasks, and running them on PyTorch's OpenMP threads.
//
// A task writes only what it owns, and partial sums are added in task order. The result
// therefore never depends on which thread ran what.
#pragma once

#include <omp.h>

#include "simd.h"

namespace pathnet {

struct Range {
  Index begin, size;
  Index end() const { return begin + size; }
};

// `total` items in blocks of nearly equal size, each at most `most` and starting on a multiple
// of `unit`. `most` is a multiple of `unit`.
class Blocks {
 public:
  Blocks(Index total, Index most, Index unit)
      : total_(total), unit_(unit), units_(ceil_div(total, unit)), count_(ceil_div(total, most)) {}

  // The same items in at least `count` blocks, or in as many as there are units.
  Blocks at_least(Index count) const {
    Blocks finer = *this;
    finer.count_ = std::max(count_, std::min(count, units_));
    return finer;
  }

  Index count() const { return count_; }
  Index largest() const { return count_ ? ceil_div(units_, count_) * unit_ : 0; }

  Range operator[](Index i) const {
    const Index begin = i * units_ / count_ * unit_;
    return {begin, std::min(total_, (i + 1) * units_ / count_ * unit_) - begin};
  }

 private:
  Index total_, unit_, units_, count_;
};

// Waking the other threads takes about as long as this many multiply-adds.
constexpr double kWorkPerWakeUp = 2e5;

// One thread or all of them: any other count makes OpenMP resize PyTorch's pool.
inline int threads_for(double multiply_adds, int threads) {
  return multiply_adds < kWorkPerWakeUp ? 1 : threads;
}

// Calls body(task, thread) for each task in [0, tasks), with thread < threads.
template <class Body>
void run_tasks(Index tasks, int threads, Body body) {
  if (threads == 1 || tasks <= 1) {
    [[maybe_unused]] FlushDenormals flush;
    for (Index task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] FlushDenormals flush;
#pragma omp for schedule(dynamic) nowait
    for (Index task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
  }
}

}  // namespace pathnet
