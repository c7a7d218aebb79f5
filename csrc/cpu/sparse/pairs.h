// The sparse route, for any number of outputs. After the first matmul it works on the active
// (sample, neuron) pairs alone, and its forward saves only those, listed by neuron.
#pragma once

#include <atomic>
#include <tuple>

#include "../operands.h"
#include "../primitives/finite.h"
#include "../primitives/matmul.h"

namespace pathnet::sparse {

struct Entry {
  std::int32_t index;
  float value;
};

// List r is entries[starts[r]] up to entries[starts[r + 1]], by rising index.
struct Lists {
  Index count;
  Ptr<Index> starts;
  Ptr<Entry> entries;

  Index total() const { return starts[count]; }
};

// The saved layout: m + 1 starts, then the entries.
inline Lists saved_lists(void* saved, Index m, Index capacity) {
  Index* starts = static_cast<Index*>(saved);
  return {m, bounded(starts, m + 1), bounded(reinterpret_cast<Entry*>(starts + m + 1), capacity)};
}

// A stable counting sort into the lists `own`, which `before` entries precede. It sets their ends.
// for_each(visit) calls visit(list, entry) for each pair.
template <class ForEach>
void sort_into(const Lists& lists, Range own, Index before, ForEach for_each) {
  const Ptr<Index> ends = lists.starts + 1;
  zero(ends + own.begin, own.size);
  for_each([&](Index list, Entry) { ++ends[list]; });
  for (Index list = own.begin; list < own.end(); ++list)
    before += std::exchange(ends[list], before);
  for_each([&](Index list, Entry entry) { lists.entries[ends[list]++] = entry; });
}

// Takes the forward's blocks of pre-activations as they come, from any thread.
class Finder {
 public:
  Finder(Index n, Index m, Index capacity, const Dropout& dropout)
      : found_(capacity),
        blocks_(ceil_div(n, kWord) * ceil_div(m, kTileRows)),
        capacity_(capacity),
        dropout_(dropout) {}

  // True if there are too many pairs, or if skipping one could hide a NaN.
  bool failed() const { return failed_; }

  void take(const Weights& layer, Range neurons, Range samples, ConstBlock z) {
    Index count = 0;
    FiniteCheck check;
    for_each_vector(layer, neurons, samples, z, [&](Index, Index, Vec value, unsigned bits) {
      count += __builtin_popcount(bits);
      check.add(value);
    });
    const Index first = used_.fetch_add(count);
    if (first + count > capacity_ || !check.passed()) return failed_.store(true);
    Index at = first;
    const float scale = static_cast<float>(1 / (1 - dropout_.probability));
    for_each_vector(
        layer, neurons, samples, z, [&](Index neuron, Index i, Vec value, unsigned bits) {
          for (; bits; bits &= bits - 1) {
            const int lane = __builtin_ctz(bits);
            if (dropout_.probability == 0 || survives((i + lane) * layer.m + neuron))
              found_[at++] = {static_cast<std::int32_t>(neuron),
                              {static_cast<std::int32_t>(i + lane), scale * value[lane]}};
          }
        });
    blocks_[block_count_++] = {neurons.begin, samples.begin, first, at};
  }

  // Whichever thread found them, the result is the same: a neuron has one block for each sample.
  void sort_by_neuron(const Lists& lists) const {
    Span* const blocks = reach(blocks_.get(), block_count_);
    std::sort(blocks, blocks + block_count_, [](Span a, Span b) {
      return std::tie(a.neuron, a.sample) < std::tie(b.neuron, b.sample);
    });
    lists.starts[0] = 0;
    sort_into(lists, {0, lists.count}, 0, [&](auto visit) {
      for (Index block = 0; block < block_count_; ++block)
        for (Index at = blocks_[block].first; at < blocks_[block].end; ++at)
          visit(found_[at].neuron, found_[at].entry);
    });
  }

 private:
  struct Found {
    std::int32_t neuron;
    Entry entry;
  };
  struct Span {
    Index neuron, sample, first, end;
  };

  template <class Visit>
  static PATHNET_INLINE void for_each_vector(const Weights& layer, Range neurons, Range samples,
                                             ConstBlock z, Visit visit) {
    for (Index r = 0; r < neurons.size; ++r) {
      const Vec bias = splat(layer.bias(neurons.begin + r));
      for (Index i = 0; i < samples.size; i += kLanes) {
        const Vec value = (Vec)((IntVec)(load(z[r] + i) + bias) & first_lanes(samples.size - i));
        visit(neurons.begin + r, samples.begin + i, value, active_bits(value));
      }
    }
  }

  // SplitMix64's output for this place in its stream.
  bool survives(std::uint64_t place) const {
    std::uint64_t bits = dropout_.seed + (place + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return ((bits ^ bits >> 31) >> 11) * 0x1p-53 >= dropout_.probability;
  }

  Buffer<Found> found_;
  Buffer<Span> blocks_;
  const Index capacity_;
  const Dropout dropout_;
  std::atomic<Index> used_{0}, block_count_{0};
  std::atomic<bool> failed_{false};
};

}  // namespace pathnet::sparse
