// out[r][c] (+)= sum over t of left[r][t] * slice[t][c], over the nonzero left[r][t] only.
//
// The slice of the right operand has at most 64 rows and stays in L1. A left row's list of nonzeros
// is then one word, and each of its bits adds one row of the slice to sums that stay in registers.
#pragma once

#include <bitset>

#include "finite.h"
#include "matmul.h"
#include "tasks.h"

namespace pathnet {

using List = std::uint64_t;

constexpr int kListTerms = 64;
constexpr int kListVecs = kLanes == 16 ? 7 : 12;  // they fit the registers, and the slice fits L1
constexpr int kListColumns = kListVecs * kLanes;

PATHNET_INLINE List list_of(In row, Index terms) {
  List list = 0;
  for (Index t = 0; t < terms; t += kLanes)
    list |= List{nonzero_bits(load(row + t, terms - t))} << t;
  return list;
}

// Room for a slice of the right operand.
struct Slice {
  Block view(Index rows, Index columns) { return padded(room.get(), rows, columns, kListColumns); }

  Array<float, kListTerms * kListColumns> room;
};

template <int Vecs>
PATHNET_NOINLINE void add_listed_rows(ConstBlock left, Ptr<const List> lists, ConstBlock slice,
                                      Block out, bool accumulate, Prefetcher later) {
  slice.stride = kListColumns;  // it always is, and a constant saves a multiplication for each term
  later.spread(left.rows);
  for (Index r = 0; r < left.rows; ++r) {
    later.advance();
#pragma GCC unroll 8
    for (int c = 0; c < Vecs * kLanes; c += kLine) prefetch<3>(out[r + 1] + c);
    const In factors = left[r];
    Vec sum[Vecs] = {};
    for (List list = lists[r]; list; list &= list - 1) {
      const Index t = __builtin_ctzll(list);
      const Vec factor = splat(factors[t]);
      const In row = opaque(slice[t]);
#pragma GCC unroll 16
      for (int v = 0; v < Vecs; ++v) sum[v] += factor * load(row + v * kLanes);
    }
#pragma GCC unroll 16
    for (int v = 0; v < Vecs; ++v) {
      const Out to = out[r] + v * kLanes;
      store(to, accumulate ? load(to) + sum[v] : sum[v]);
    }
  }
}

// `lists` has one for each row of `left`. `slice` is a view of a Slice, and must be finite, since a
// skipped 0 * inf should be NaN. `later` is fetched meanwhile.
inline void listed_matmul(ConstBlock left, Ptr<const List> lists, ConstBlock slice, Block out,
                          bool accumulate, Prefetcher later) {
  with_vectors<kListVecs>(slice.columns, [&](auto vecs) {
    add_listed_rows<vecs>(left, lists, slice, out, accumulate, later);
  });
}

// The listed matmul's time over a dense one's. A term takes a load for each vector and one more,
// and at least the latency of a multiply-add, in which eight could start.
inline double listed_time(double density, Index terms, Index columns) {
  const double vecs = Blocks(columns, kListColumns, kLanes).largest() / kLanes;
  return (density * std::max(vecs + 1, 8.0) + 40.0 / terms) / vecs;
}

// One thread's scratch memory for a matmul that is listed or dense, whichever is the faster.
template <Index MostRows>
class alignas(64) AdaptiveMatmul {
 public:
  // out (+)= left * (the rows `terms` of `right`, in `columns`). `left` has at most MostRows rows
  // and kListTerms columns.
  void run(ConstBlock left, WithOnes right, Range terms, Range columns, Block out,
           bool accumulate) {
    Index nonzeros = 0;
    for (Index r = 0; r < left.rows; ++r) {
      lists_[r] = list_of(left[r], terms.size);
      nonzeros += std::bitset<kListTerms>(lists_[r]).count();
    }
    const bool lists_pay =
        listed_time(1.0 * nonzeros / (left.rows * terms.size), terms.size, columns.size) < 1;
    const Index unit = lists_pay ? kLanes : kPanel;
    const Blocks slices(columns.size, kListColumns / unit * unit, unit);
    for (Index index = 0; index < slices.count(); ++index) {
      const Range own = slices[index], next = slices[(index + 1) % slices.count()];
      const Block slice = slice_.view(terms.size, own.size), to = out.columns_in(own);
      const bool finite = fill(slice, right, terms.begin, columns.begin + own.begin);
      const Index next_term = next.begin ? terms.begin : terms.end();
      Prefetcher later(right.block[next_term] + columns.begin + next.begin, terms.size, next.size,
                       right.block.stride);
      if (lists_pay && finite) {
        listed_matmul(left, lists_.get(), slice, to, accumulate, later);
      } else {
        later.spread(tile_count(to.rows, to.columns));
        matmul(Left::plain(left), slice, to, accumulate, later);
      }
    }
  }

 private:
  // Returns whether all of the slice is finite.
  static bool fill(Block slice, WithOnes from, Index first_row, Index first_column) {
    FiniteCheck check;
    for (Index t = 0; t < slice.rows; ++t) {
      for (Index c = 0; c < slice.columns; c += kLanes) {
        const Vec value = from.at(first_row + t, first_column + c);
        store(slice[t] + c, value);
        check.add(value);
      }
    }
    return check.passed();
  }

  Slice slice_;
  Array<List, MostRows> lists_;
};

}  // namespace pathnet
