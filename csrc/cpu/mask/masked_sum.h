// out[r][c] = sum over t of bit[r][t] * scale[t] * source[t][c], with no multiplication.
//
// The terms come in groups of four or five. A table holds the subset sums of each group, for one
// slice of columns, and stays in L1. A row then takes one look-up and one add for each group,
// where a plain matmul takes four or five multiply-adds. The loads of the look-ups set the pace.
#pragma once

#include "../backward.h"
#include "../primitives/prefetcher.h"

namespace pathnet::mask {

constexpr int kSlice = std::max(kLanes, 8);  // a wider slice leaves L1 room for fewer groups
constexpr int kSliceVecs = kSlice / kLanes;
constexpr int kLookUpRows = 8 / kSliceVecs;  // eight sums in flight hide the latency of an add
constexpr int kTableEntries = 26 * 1024 / (kSlice * sizeof(float));
constexpr int kSmallGroup = 4, kLargeGroup = 5;
constexpr Index kRowsForLargeGroups = 128;     // fewer do not earn back twice the entries
constexpr Index kSpanGroups = 208;             // whose codes stay in L2
constexpr Index kCodeStride = kMostRows + 64;  // an odd number of cache lines
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// A number for each of kWord rows.
using Words = std::uint16_t __attribute__((vector_size(2 * kWord)));
using Bytes = std::uint8_t __attribute__((vector_size(kWord)));

constexpr Index table_terms(int group) { return (kTableEntries >> group) * group; }

class alignas(64) MaskedSum {
 public:
  struct Operands {
    WithOnes source;
    In scale;
    Index rows;
    Range columns;
    Block out;
  };

  // subsets(group of terms, at most kWord rows) returns those rows' bits, as Words. `out` has whole
  // words of rows.
  template <class Subsets>
  void run(const Operands& operands, Subsets subsets) {
    operands.rows < kRowsForLargeGroups ? in_groups_of<kSmallGroup>(operands, subsets)
                                        : in_groups_of<kLargeGroup>(operands, subsets);
  }

 private:
  // A subset is coded as its bits times this: its entry's offset in units of 8 bytes, which an x86
  // address scales for free.
  static constexpr std::uint16_t kEncode = kSlice * sizeof(float) / 8;
  static_assert(((1 << kLargeGroup) - 1) * kEncode <= UINT8_MAX);

  // The codes are made for a span of the terms at a time, and serve every slice.
  template <int Group, class Subsets>
  void in_groups_of(const Operands& operands, Subsets subsets) {
    const Blocks spans(operands.source.block.rows, kSpanGroups * Group, Group);
    for (Index span = 0; span < spans.count(); ++span) {
      const Range terms = spans[span];
      const Index rows = operands.rows, groups = ceil_div(terms.size, Group);
      const auto all = codes(rows);
      for (Index group = 0; group < groups; ++group) {
        const Range own = at_most(Group, terms.begin + group * Group, terms.end());
        const auto encode = [&](Range some) PATHNET_INLINED {
          const Bytes bytes = __builtin_convertvector(subsets(own, some) * kEncode, Bytes);
          std::memcpy(reach(all[group] + some.begin, kWord), &bytes, kWord);
        };
        Index r = 0;
        for (; r + kWord <= rows; r += kWord) encode({r, kWord});
        if (r < rows) encode({r, rows - r});
      }
      add_span<Group>(operands, terms, Blocks(groups, kTableEntries >> Group, 1));
    }
  }

  // A row of codes for each group of a span.
  View<std::uint8_t> codes(Index rows) {
    return matrix(codes_.get(), kSpanGroups, kCodeStride).columns_in({0, round_up(rows, kWord)});
  }

  // A slice's sums go from table to table in a small, contiguous array, and reach `out` once.
  template <int Group>
  PATHNET_NOINLINE void add_span(const Operands& operands, Range terms, Blocks tables) {
    const auto [source, scale, row_count, columns, out] = operands;
    const Index rows = round_up(row_count, kLookUpRows);
    for (Index c = 0; c < columns.size; c += kSlice) {
      const Block result = out.columns_in(at_most(kSlice, c, columns.size));
      const Block carried = matrix(carried_.get(), rows, kSlice);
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
        Prefetcher later(source.block[next] + column, groups.size * Group, 1, source.block.stride);
        later.spread(rows / kLookUpRows);
        for (Index r = 0; r < rows; r += kLookUpRows) {
          later.advance();
          look_up<Group>(codes(rows).rows_in(groups), r, from, to);
        }
      }
    }
  }

  template <int Group>
  static PATHNET_INLINE void fill(WithOnes source, In scale, Index first, Index end, Index column,
                                  Out entries) {
    const bool whole = first + Group <= end && column + kSlice <= source.block.columns;
    for (int v = 0; v < kSliceVecs; ++v) {
      const Index at = column + v * kLanes;
      Vec term[Group];
#pragma GCC unroll 8
      for (int i = 0; i < Group; ++i)
        term[i] = whole             ? scale[first + i] * load(source.block[first + i] + at)
                  : first + i < end ? scale[first + i] * source.at(first + i, at)
                                    : Vec{};
      // The empty sum is 0 * each term, so that inf and NaN spread as in a plain matmul.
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
  PATHNET_INLINE void look_up(View<const std::uint8_t> subsets, Index row, Block from,
                              Block to) const {
    Vec sum[kLookUpRows][kSliceVecs] = {};
    In entries = table_.get();
#pragma GCC unroll 2
    for (Index group = 0; group < subsets.rows; ++group) {
      std::uint64_t codes = 0;  // one load for all the rows leaves the load ports to the table
      std::memcpy(&codes, reach(subsets[group] + row, kLookUpRows), kLookUpRows);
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
  Array<std::uint8_t, kSpanGroups * kCodeStride> codes_;
};

}  // namespace pathnet::mask
