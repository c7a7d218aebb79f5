// out[r][c] (+)= sum over t of left[r][t] * tile[t][c], over the nonzero left[r][t] only.
//
// The tile has at most 64 terms and stays in L1. A row's list of nonzeros is then one word, and
// each of its bits adds one line of the tile to sums that stay in registers.
#pragma once

#include <bitset>

#include "product.h"

namespace pathnet {

using List = std::uint64_t;

constexpr int kListTerms = 64;
constexpr int kListVecs = kLanes == 16 ? 7 : 12;  // they fit the registers, and the tile fits L1
constexpr int kListColumns = kListVecs * kLanes;

// NaN is not zero.
PATHNET_INLINE List list_of(In row, Index terms) {
  List list = 0;
  for (Index t = 0; t < terms; t += kLanes)
    list |= List{active_bits(magnitude(load(row + t, terms - t)))} << t;
  return list;
}

struct Listed {
  Ptr<const List> lists;  // one for each row
  In values;
  Index stride, rows;
};

template <int Vecs>
__attribute__((noinline)) void add_lines(Listed left, In tile, Block out, bool accumulate,
                                         Prefetcher later) {
  later.spread(left.rows);
  for (Index r = 0; r < left.rows; ++r) {
    later.advance();
#pragma GCC unroll 8
    for (int c = 0; c < Vecs * kLanes; c += kLine) prefetch<3>(out[r + 1] + c);
    const In values = left.values + r * left.stride;
    Vec sum[Vecs] = {};
    for (List list = left.lists[r]; list; list &= list - 1) {
      const Index t = __builtin_ctzll(list);
      const Vec factor = splat(values[t]);
      const In line = opaque(tile + t * kListColumns);
#pragma GCC unroll 16
      for (int v = 0; v < Vecs; ++v) sum[v] += factor * load(line + v * kLanes);
    }
#pragma GCC unroll 16
    for (int v = 0; v < Vecs; ++v) {
      const Out to = out[r] + v * kLanes;
      store(to, accumulate ? load(to) + sum[v] : sum[v]);
    }
  }
}

// The tile must be finite, since a skipped 0 * inf should be NaN. `later` is fetched meanwhile.
template <int Vecs = kListVecs>
PATHNET_INLINE void multiply_listed(Listed left, In tile, Index columns, Block out, bool accumulate,
                                    Prefetcher later) {
  if constexpr (Vecs > 1) {
    if (columns <= (Vecs - 1) * kLanes)
      return multiply_listed<Vecs - 1>(left, tile, columns, out, accumulate, later);
  }
  add_lines<Vecs>(left, tile, out, accumulate, later);
}

// Its time over a dense product's. A term takes a load for each vector and one more, and at least
// the latency of a multiply-add, in which eight could start.
inline double listed_time(double density, Index terms, Index columns) {
  const double vecs = Blocks(columns, kListColumns, kLanes).largest() / kLanes;
  return (density * std::max(vecs + 1, 8.0) + 40.0 / terms) / vecs;
}

// The product of a block of `left` with at most kListTerms rows of `source`, by lists or densely.
template <Index MostRows>
class alignas(64) ProductOverNonzeros {
 public:
  void run(Block left, Index rows, Source source, Range terms, Range columns, Block out,
           bool accumulate) {
    Index nonzeros = 0;
    for (Index r = 0; r < rows; ++r) {
      lists_[r] = list_of(left[r], terms.size);
      nonzeros += std::bitset<kListTerms>(lists_[r]).count();
    }
    const bool pays =
        listed_time(1.0 * nonzeros / (rows * terms.size), terms.size, columns.size) < 1;
    const Index unit = pays ? kLanes : kPanel;
    const Blocks slices(columns.size, kListColumns / unit * unit, unit);
    for (Index slice = 0; slice < slices.count(); ++slice) {
      const Range own = slices[slice], next = slices[(slice + 1) % slices.count()];
      const bool finite = fill_tile(source, terms, {columns.begin + own.begin, own.size});
      const Index next_term = next.begin ? terms.begin : terms.end();
      const Prefetcher later(source.data + next_term * source.d + columns.begin + next.begin,
                             terms.size, next.size, source.d);
      const Block to{out.data + own.begin, out.stride};
      if (pays && finite)
        multiply_listed({lists_.get(), left.data, left.stride, rows}, tile_.get(), own.size, to,
                        accumulate, later);
      else
        multiply({left.data, left.stride, 1}, rows, Right::plain(tile_.get(), kListColumns),
                 own.size, terms.size, to, accumulate, later);
    }
  }

 private:
  // Returns whether all of it is finite.
  bool fill_tile(Source source, Range terms, Range columns) {
    IntVec spoiled{};
    for (Index t = 0; t < terms.size; ++t) {
      for (Index c = 0; c < columns.size; c += kLanes) {
        const Vec value = source.at(terms.begin + t, columns.begin + c);
        store(tile_.get() + t * kListColumns + c, value);
        spoiled |= (IntVec)(value - value);
      }
    }
    return !active_bits(magnitude((Vec)spoiled));
  }

  Array<float, kListTerms * kListColumns> tile_;
  Array<List, MostRows> lists_;
};

}  // namespace pathnet
