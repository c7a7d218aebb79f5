// out[r][c] = sum over t of bit[r][t] * scale[t] * source[t][c], with no multiplication.
//
// The terms come in groups of four or five. A table holds the subset sums of each group, for one
// slice of columns, and stays in L1. A row then takes one look-up and one add for each group,
// where a plain product takes four or five multiply-adds. The loads of the look-ups set the pace.
#pragma once

#include "../backward.h"

namespace pathnet::mask {

constexpr int kSlice = std::max(kLanes, 8);  // a wider slice leaves L1 room for fewer groups
constexpr int kSliceVecs = kSlice / kLanes;
constexpr int kLookUpRows = 8 / kSliceVecs;  // eight sums in flight hide the latency of an add
constexpr int kTableEntries = 26 * 1024 / (kSlice * sizeof(float));
constexpr int kSmallGroup = 4, kLargeGroup = 5;
constexpr Index kRowsForLargeGroups = 128;  // fewer do not earn back twice the entries
constexpr Index kSpanGroups = 208;          // whose codes stay in L2
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

constexpr Index table_terms(int group) { return (kTableEntries >> group) * group; }

class alignas(64) MaskedSum {
 public:
  // A subset is coded as its bits times this: its entry's offset in units of 8 bytes, which an x86
  // address scales for free.
  static constexpr int kEncode = kSlice * sizeof(float) / 8;
  static_assert(((1 << kLargeGroup) - 1) * kEncode <= UINT8_MAX);

  struct Problem {
    Source source;
    In scale;
    Index terms, rows;
    Range columns;
    Block out;
  };

  // encode(group of terms, codes) gives each row's subset, for whole words of rows.
  template <class Encode>
  void run(const Problem& problem, Encode encode) {
    problem.rows < kRowsForLargeGroups ? in_groups_of<kSmallGroup>(problem, encode)
                                       : in_groups_of<kLargeGroup>(problem, encode);
  }

 private:
  // The codes are made for a span of the terms at a time, and serve every slice.
  template <int Group, class Encode>
  void in_groups_of(const Problem& problem, Encode encode) {
    const Blocks spans(problem.terms, kSpanGroups * Group, Group);
    const Index rows = round_up(problem.rows, kLookUpRows);
    Array<std::uint8_t, kMostRows> codes = {};
    for (Index span = 0; span < spans.count(); ++span) {
      const Range terms = spans[span];
      const Blocks tables(ceil_div(terms.size, Group), kTableEntries >> Group, 1);
      for (Index table = 0; table < tables.count(); ++table) {
        const Range groups = tables[table];
        for (Index group = 0; group < groups.size; ++group) {
          const Index first = terms.begin + (groups.begin + group) * Group;
          encode(Range{first, std::min<Index>(Group, terms.end() - first)}, codes.get());
          const auto to = codes_.get() + groups.begin * rows + group * kLookUpRows;
          for (Index r = 0; r < rows; r += kLookUpRows)
            std::memcpy(reach(to + r * groups.size, kLookUpRows),
                        reach(codes.get() + r, kLookUpRows), kLookUpRows);
        }
      }
      add_span<Group>(problem, terms, tables);
    }
  }

  // A slice's sums go from table to table in a small, dense array, and reach `out` once.
  template <int Group>
  __attribute__((noinline)) void add_span(const Problem& problem, Range terms, Blocks tables) {
    const auto [source, scale, all_terms, row_count, columns, out] = problem;
    const Index rows = round_up(row_count, kLookUpRows);
    for (Index c = 0; c < columns.size; c += kSlice) {
      const Block result{out.data + c, out.stride}, carried{carried_.get(), kSlice};
      const Block before = terms.begin ? result : Block{};
      for (Index table = 0; table < tables.count(); ++table) {
        const Range groups = tables[table];
        for (Index group = 0; group < groups.size; ++group)
          fill<Group>(source, scale, terms.begin + (groups.begin + group) * Group, terms.end(),
                      columns.begin + c, table_.get() + (group * kSlice << Group));
        const bool last = table + 1 == tables.count();
        const Block from = table ? carried : before, to = last ? result : carried;
        // The next table's terms are fetched meanwhile, up to the end of its slice.
        const Index next = terms.begin + (last ? 0 : groups.end() * Group);
        const Index column = columns.begin + c + (last ? 2 * kSlice : kSlice) - 1;
        Prefetcher later(source.data + next * source.d + column, groups.size * Group, 1, source.d);
        later.spread(rows / kLookUpRows);
        for (Index r = 0; r < rows; r += kLookUpRows) {
          later.advance();
          look_up<Group>(groups.size, codes_.get() + groups.begin * rows + r * groups.size, r, from,
                         to);
        }
      }
    }
  }

  template <int Group>
  static PATHNET_INLINE void fill(Source source, In scale, Index first, Index end, Index column,
                                  Out entries) {
    const bool whole = first + Group <= end && column + kSlice <= source.d;
    for (int v = 0; v < kSliceVecs; ++v) {
      const Index at = column + v * kLanes;
      Vec term[Group];
#pragma GCC unroll 8
      for (int i = 0; i < Group; ++i)
        term[i] = whole ? scale[first + i] * load(source.data + (first + i) * source.d + at)
                  : first + i < end ? scale[first + i] * source.at(first + i, at)
                                    : Vec{};
      // The empty sum is 0 * each term, so that inf and NaN spread as in a plain product.
      Vec none = term[0] * 0;
      for (int i = 1; i < Group; ++i) none += term[i] * 0;
      const Vec low[4] = {none, none + term[0], none + term[1], none + term[0] + term[1]};
      Vec high[1 << (Group - 2)];
#pragma GCC unroll 8
      for (int subset = 0; subset < 1 << (Group - 2); ++subset) {
        if (subset) {
          const int rest = subset & (subset - 1);
          const Vec lowest = term[2 + __builtin_ctz(subset)];
          high[subset] = rest ? high[rest] + lowest : lowest;
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i)
          store(entries + (4 * subset + i) * kSlice + v * kLanes,
                subset ? low[i] + high[subset] : low[i]);
      }
    }
  }

  template <int Group>
  PATHNET_INLINE void look_up(Index groups, Ptr<const std::uint8_t> subsets, Index row, Block from,
                              Block to) const {
    Vec sum[kLookUpRows][kSliceVecs] = {};
    In entries = table_.get();
#pragma GCC unroll 2
    for (Index group = 0; group < groups; ++group) {
      std::uint64_t codes = 0;  // one load for all the rows leaves the load ports to the table
      std::memcpy(&codes, reach(subsets + group * kLookUpRows, kLookUpRows), kLookUpRows);
#pragma GCC unroll 8
      for (int r = 0; r < kLookUpRows; ++r) {
        // Left to itself, the compiler takes twice the instructions to form these addresses.
        const Index offset = opaque((codes >> 8 * (r % 2)) & 0xff);
        if (r % 2) codes = opaque(codes >> 16);
#pragma GCC unroll 4
        for (int v = 0; v < kSliceVecs; ++v) sum[r][v] += load(entries + 2 * offset + v * kLanes);
      }
      entries = opaque(entries + (kSlice << Group));
    }
#pragma GCC unroll 8
    for (int r = 0; r < kLookUpRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kSliceVecs; ++v)
        store(to[row + r] + v * kLanes,
              from.data ? load(from[row + r] + v * kLanes) + sum[r][v] : sum[r][v]);
    }
  }

  Array<float, kTableEntries * kSlice> table_;
  Array<float, kMostRows * kSlice> carried_;
  // For each table: (tiles of rows, groups, rows of a tile)
  Array<std::uint8_t, kMostRows * kSpanGroups> codes_;
};

}  // namespace pathnet::mask
