// out[r][c] (+)= sum over t of bit[r][t] * scale[t] * source[t][c], with no multiplication.
//
// The terms come in groups of four. A table holds the 16 subset sums of each group, for one
// slice of columns, and stays in L1. A row then takes one look-up and one add for each group,
// where a plain product takes four multiply-adds.
#pragma once

#include <array>

#include "../backward.h"

namespace pathnet::mask {

constexpr int kSlice = kLine;  // a wider slice leaves L1 room for fewer groups
constexpr int kSliceVecs = kSlice / kLanes;
constexpr int kGroup = 4;
constexpr int kSubsets = 1 << kGroup;
constexpr int kTableGroups = 26 * 1024 / (kSubsets * kSlice * sizeof(float));
constexpr int kTableTerms = kTableGroups * kGroup;
constexpr int kLookUpRows = 8 / kSliceVecs;  // eight sums in flight hide the latency of an add
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

class alignas(64) MaskedSum {
 public:
  // A subset is coded as its four bits times this: its entry's offset in units of 8 bytes, which
  // an x86 address scales for free.
  static constexpr int kEncode = kSlice * sizeof(float) / 8;

  // Says which subset of `group` each row takes. `codes` is filled to a multiple of kLookUpRows.
  void choose(Index group, Ptr<const std::uint8_t> codes, Index rows) {
    for (Index r = 0; r < rows; r += kLookUpRows)
      std::memcpy(&subsets_[r / kLookUpRows][group], reach(codes + r, kLookUpRows), kLookUpRows);
  }

  void run(Source source, In scale, Range terms, Range columns, Index rows, Block out,
           bool accumulate, Prefetcher prefetcher) {
    const Index groups = ceil_div(terms.size, kGroup);
    for (Index c = 0; c < columns.size; c += kSlice) {
      fill_table(source, scale, terms, columns.begin + c);
      for (Index r = 0; r < rows; r += kLookUpRows) {
        const Block to{out[r] + c, out.stride};
        if (prefetcher.done()) {
          look_up(groups, r, to, accumulate, [] {});
          continue;
        }
        look_up(groups, r, to, accumulate, [&] { prefetcher.fetch_line(); });
        for (Index i = groups; i < kLookUpRows * prefetcher.array_count(); ++i)
          prefetcher.fetch_line();
      }
    }
  }

 private:
  void fill_table(Source source, In scale, Range terms, Index column) {
    for (Index group = 0; group * kGroup < terms.size; ++group) {
      const Index first = terms.begin + group * kGroup;
      for (Index t = first; t < std::min(first + kGroup, terms.end()); ++t)
        if (column + 2 * kSlice < source.d)
          prefetch<3>(source.data + t * source.d + column + 2 * kSlice);
      for (int v = 0; v < kSliceVecs; ++v) {
        Vec term[kGroup];
#pragma GCC unroll 4
        for (int i = 0; i < kGroup; ++i)
          term[i] = first + i < terms.end()
                        ? scale[first + i] * source.at(first + i, column + v * kLanes)
                        : Vec{};
        // The empty sum is 0 * each term, so that inf and NaN spread as in a plain product.
        const Vec none = term[0] * 0 + term[1] * 0 + term[2] * 0 + term[3] * 0;
        const Vec low[4] = {none, none + term[0], none + term[1], none + term[0] + term[1]};
        const Vec high[4] = {Vec{}, term[2], term[3], term[2] + term[3]};
#pragma GCC unroll 16
        for (int subset = 0; subset < kSubsets; ++subset)
          store(table_.get() + (group * kSubsets + subset) * kSlice + v * kLanes,
                subset < 4 ? low[subset] : low[subset % 4] + high[subset / 4]);
      }
    }
  }

  template <class EachTurn>
  PATHNET_INLINE void look_up(Index groups, Index row, Block out, bool accumulate,
                              EachTurn each_turn) const {
    Vec sum[kLookUpRows][kSliceVecs] = {};
    const auto& subsets = subsets_[row / kLookUpRows];
#pragma GCC unroll 2
    for (Index group = 0; group < groups; ++group) {
      each_turn();
      // Left to itself, the compiler takes twice the instructions to form these addresses.
      const In entries = opaque(table_.get() + group * kSubsets * kSlice);
      std::uint64_t codes = 0;  // one load for all the rows leaves the load ports to the table
      std::memcpy(&codes, &subsets[group], kLookUpRows);
#pragma GCC unroll 8
      for (int r = 0; r < kLookUpRows; ++r) {
        const Index offset = opaque((codes >> 8 * (r % 2)) & 0xff);
        if (r % 2) codes = opaque(codes >> 16);
#pragma GCC unroll 4
        for (int v = 0; v < kSliceVecs; ++v) sum[r][v] += load(entries + 2 * offset + v * kLanes);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kLookUpRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kSliceVecs; ++v) {
        const Out to = out[r] + v * kLanes;
        store(to, accumulate ? load(to) + sum[r][v] : sum[r][v]);
      }
    }
  }

  using Codes = std::array<std::uint8_t, kLookUpRows>;
  Array<float, kTableGroups * kSubsets * kSlice> table_;
  Array<Array<Codes, kTableGroups>, kMostRows / kLookUpRows> subsets_;
};

}  // namespace pathnet::mask
