// Cutting work into tasks, and running them on PyTorch's threads.
//
// A task writes only what it owns, and partial sums are added in task order. The result
// therefore never depends on which thread ran what.
#pragma once

#include <atomic>
#include <chrono>
#include <vector>

#include "block.h"

namespace pathnet {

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

// One thread or all of them: PyTorch wakes its whole pool, however few have work.
inline int threads_for(double multiply_adds, int threads) {
  return multiply_adds < kWorkPerWakeUp ? 1 : threads;
}

// Set by pathnet_use_threads, before any kernel is called with more than one thread.
inline ParallelFor parallel_for = nullptr;

// Calls body(thread) for each thread < threads. No call may rely on another: PyTorch is free to
// make them one after the other, and does so inside a parallel region of its own.
template <class Body>
void on_each_thread(Index threads, Body body) {
  const auto chunk = [](Index thread, Index end, void* context) {
    [[maybe_unused]] const FlushDenormals flush;
    for (; thread < end; ++thread) (*static_cast<Body*>(context))(static_cast<int>(thread));
  };
  if (threads == 1) return chunk(0, 1, &body);
  // No body throws, so a failure is the pool's: it had no memory to start with.
  if (parallel_for(0, threads, 1, chunk, &body) != 0) throw std::bad_alloc();
}

// Calls body(task, thread) for each task in [0, tasks), with thread < threads.
template <class Body>
void run_tasks(Index tasks, int threads, Body body) {
  alignas(64) std::atomic<Index> taken{0};
  on_each_thread(tasks > 1 ? threads : 1, [&](int thread) {
    for (Index task = taken++; task < tasks; task = taken++) body(task, thread);
  });
}

// Calls body(round, thread) for each round < rounds and thread < threads. A round begins when all
// of the one before it has ended.
//
// Returning to PyTorch between rounds costs 2 microseconds, a twentieth of a small training step,
// so a thread spins for the others. If they are late they may not be running at all. Then every
// thread returns, PyTorch does the waiting, and they all go on from where they were.
template <class Body>
void run_rounds(Index rounds, Index threads, Body body) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kPatience{50};
  std::vector<Index> resume_at(threads);
  struct alignas(64) {
    std::atomic<Index> calls_ended{0};
    std::atomic<bool> leaving{false};
  } shared;
  const auto may_begin = [&](Index round) {
    const auto ready = [&] { return shared.calls_ended >= round * threads; };
    if (!ready()) {
      const auto deadline = Clock::now() + kPatience;
      while (!ready() && !shared.leaving)
        if (Clock::now() > deadline) shared.leaving = true;
    }
    return !shared.leaving;
  };
  while (shared.calls_ended < rounds * threads) {
    shared.leaving = false;
    const Index due = shared.calls_ended / threads;  // this round waits for nothing
    on_each_thread(threads, [&](int thread) {
      Index round = resume_at[thread];
      for (; round < rounds && (round == due || may_begin(round)); ++round) {
        body(round, thread);
        ++shared.calls_ended;
      }
      resume_at[thread] = round;
    });
  }
}

}  // namespace pathnet
