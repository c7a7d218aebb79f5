// Lists cut by bands of their indices, so that what a band refers to stays in the cache.
#pragma once

#include "../primitives/tasks.h"
#include "pairs.h"

namespace pathnet::sparse {

constexpr int kVecs = 8;
constexpr Index kColumns = kVecs * kLanes;  // of a slice
constexpr Index kListBlock = 128;           // lists that are finished together
constexpr Index kBandRows = 256 * 1024 / (kColumns * sizeof(float));  // a slice of them fits in L2
constexpr double kLeastSegment = 8;  // entries that earn back visiting a list once for each band

// A list has one segment of entries in each band.
class Bands {
 public:
  Bands(const Lists& lists, Index indices, int threads)
      : rows(indices, round_up(most_rows(lists, indices), kLine), kLine),
        lists(lists),
        cuts_((rows.count() + 1) * lists.count) {
    const Blocks blocks(lists.count, kListBlock, 1);
    run_tasks(blocks.count(), threads, [&](Index block, int) {
      const Range own = blocks[block];
      for (Index list = own.begin; list < own.end(); ++list) cut(list);
    });
  }

  Range segment(Index band, Index list) const {
    const Index begin = cuts_[band * lists.count + list];
    return {begin, cuts_[(band + 1) * lists.count + list] - begin};
  }

  // The segments of one band lie too far apart for the hardware to foresee.
  PATHNET_INLINE void fetch(Index band, Index list) const {
    if (list >= lists.count) return;
    constexpr Index kPerLine = kLine * sizeof(float) / sizeof(Entry);
    const Range entries = segment(band, list);
    for (Index at = 0; at < std::min(entries.size, kMostFetched) + kPerLine - 1; at += kPerLine)
      prefetch<3>(lists.entries + entries.begin + at);
  }

  const Blocks rows;
  const Lists lists;

 private:
  static constexpr Index kMostFetched = 128;

  static Index most_rows(const Lists& lists, Index indices) {
    const double fraction = (lists.total() + 1.0) / lists.count / indices;
    return std::max<Index>(kBandRows, std::min<double>(kLeastSegment / fraction, indices));
  }

  void cut(Index list) const {
    Index at = cuts_[list] = lists.starts[list];
    const Index last = lists.starts[list + 1];
    for (Index band = 0; band < rows.count(); ++band) {
      for (const Index end = rows[band].end(); at < last && lists.entries[at].index < end;) ++at;
      cuts_[(band + 1) * lists.count + list] = at;
    }
  }

  Buffer<Index> cuts_;
};

// The same pairs, listed by their other side. A task sorts one band, by counting.
class Flipped {
 public:
  Flipped(const Bands& from, Index count, int threads)
      : starts_(count + 1), entries_(from.lists.total()), count_(count) {
    starts_[0] = 0;
    run_tasks(from.rows.count(), threads, [&](Index band, int) { sort(from, band); });
  }

  Lists lists() const { return {count_, starts_.get(), entries_.get()}; }

 private:
  void sort(const Bands& from, Index band) const {
    Index before = 0;
    for (Index list = 0; list < from.lists.count; ++list)
      before += from.segment(band, list).begin - from.lists.starts[list];
    sort_into(lists(), from.rows[band], before, [&](auto visit) {
      for (Index list = 0; list < from.lists.count; ++list) {
        from.fetch(band, list + 4);
        const Range segment = from.segment(band, list);
        for (Index at = segment.begin; at < segment.end(); ++at) {
          const Entry entry = from.lists.entries[at];
          visit(entry.index, Entry{static_cast<std::int32_t>(list), entry.value});
        }
      }
    });
  }

  Buffer<Index> starts_;
  Buffer<Entry> entries_;
  Index count_;
};

}  // namespace pathnet::sparse
