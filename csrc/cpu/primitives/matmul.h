// out[r][c] (+)= sum over t of left[r][t] * right[t][c], on blocks that fit the cache.
//
// The left operand is broadcast from where it lies, so the weights are never repacked. A tile is
// the part of the result that fits the registers: a strip of kTileRows rows, by a panel of kPanel
// columns. Only a tile's own rows are stored, but always in whole vectors. So a result may be cut
// into parts at any row, and at any multiple of kLanes columns.
#pragma once

#include "block.h"
#include "prefetcher.h"

namespace pathnet {

constexpr int kTileRows = 6;
constexpr int kTileVecs = kRegisters / 8;  // the sums take 24 of 32 registers, or 12 of 16
constexpr int kPanel = kTileVecs * kLanes;

template <int Vecs>
struct Tile {
  Vec sums[kTileRows][Vecs];
};

// A tile's rows of the left operand. Rows past the end repeat the last one.
struct Strip {
  In row[kTileRows];
  Index step;
};

// Element (r, t) is data[r * row_stride + t * step].
struct Left {
  In data;
  Index rows, depth, row_stride, step;

  static Left plain(ConstBlock from) {
    return {from.data, from.rows, from.columns, from.stride, 1};
  }
  static Left transposed(ConstBlock from) {
    return {from.data, from.columns, from.rows, 1, from.stride};
  }

  PATHNET_INLINE Strip strip(Range own) const {
    check_range(own.begin, own.size, rows);
    Strip found{{}, step};
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r)
      found.row[r] =
          opaque(narrowed(data + (own.begin + std::min<Index>(r, own.size - 1)) * row_stride,
                          (depth - 1) * step + 1));
    return found;
  }
};

// Calls body(vecs) with the number of vectors that `columns` fill, as a compile-time constant.
template <int MostVecs, class Body>
PATHNET_INLINE void with_vectors(Index columns, Body body) {
  if constexpr (MostVecs > 1) {
    if (columns <= (MostVecs - 1) * kLanes) return with_vectors<MostVecs - 1>(columns, body);
  }
  body(std::integral_constant<int, MostVecs>{});
}

// `panel` is padded, and has at least one row. meanwhile(t) is called for each term.
template <int Vecs, class Meanwhile>
PATHNET_INLINE Tile<Vecs> multiply_tile(const Strip& strip, ConstBlock panel, Meanwhile meanwhile) {
  Tile<Vecs> tile = {};
  if (panel.rows < 1) __builtin_unreachable();  // or the compiler keeps a second path for no terms
#pragma GCC unroll 2
  for (Index t = 0; t < panel.rows; ++t) {
    meanwhile(t);
    Vec column[Vecs];
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; ++v) column[v] = load(panel[t] + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r) {
      const Vec factor = splat(strip.row[r][t * strip.step]);
#pragma GCC unroll 4
      for (int v = 0; v < Vecs; ++v) tile.sums[r][v] += factor * column[v];
    }
  }
  return tile;
}

template <int Vecs>
PATHNET_INLINE Tile<Vecs> multiply_tile(const Strip& strip, ConstBlock panel) {
  return multiply_tile<Vecs>(strip, panel, [](Index) {});
}

// Calls visit(row, first column, sum) for each vector in the first `rows` rows of a tile.
template <int Vecs, class Visit>
PATHNET_INLINE void for_each_sum(Tile<Vecs>& tile, Index rows, Visit visit) {
#pragma GCC unroll 6
  for (int r = 0; r < kTileRows; ++r) {
    if (r > 0 && r >= rows) break;
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; ++v) visit(r, v * kLanes, tile.sums[r][v]);
  }
}

template <int Vecs>
PATHNET_INLINE void prefetch_tile(ConstBlock from) {
  for (int r = 0; r < kTileRows; ++r)
    for (int c = 0; c < Vecs * kLanes; c += kLine) prefetch<3>(from[r] + c);
}

template <int Vecs>
PATHNET_INLINE void add_to(Tile<Vecs>& tile, ConstBlock from) {
  for_each_sum(tile, from.rows,
               [&](int r, int c, Vec& sum) PATHNET_INLINED { sum += load(from[r] + c); });
}

template <int Vecs>
PATHNET_INLINE Tile<Vecs> load_tile(ConstBlock from) {
  Tile<Vecs> tile = {};
  for_each_sum(tile, from.rows,
               [&](int r, int c, Vec& sum) PATHNET_INLINED { sum = load(from[r] + c); });
  return tile;
}

template <int Vecs>
PATHNET_INLINE void store(Block to, Tile<Vecs> tile) {
  for_each_sum(tile, to.rows,
               [&](int r, int c, Vec sum) PATHNET_INLINED { store(to[r] + c, sum); });
}

constexpr Index tile_count(Index rows, Index columns) {
  return ceil_div(rows, kTileRows) * ceil_div(columns, kPanel);
}

// Calls body(vecs, strip, rows, columns) for each tile, and advances `later` as often.
template <class Body>
PATHNET_INLINE void for_each_tile(Left left, Index all_columns, Prefetcher& later, Body body) {
  for (Index r = 0; r < left.rows; r += kTileRows) {
    const Range rows = at_most(kTileRows, r, left.rows);
    const Strip strip = left.strip(rows);
    for (Index c = 0; c < all_columns; c += kPanel) {
      const Range columns = at_most(kPanel, c, all_columns);
      later.advance();
      with_vectors<kTileVecs>(columns.size,
                              [&](auto vecs) PATHNET_INLINED { body(vecs, strip, rows, columns); });
    }
  }
}

// `right` and `out` are padded. `later` advances once for each tile.
PATHNET_NOINLINE inline void matmul(Left left, ConstBlock right, Block out, bool accumulate,
                                    Prefetcher& later) {
  for_each_tile(left, right.columns, later,
                [&](auto vecs, const Strip& strip, Range rows, Range columns) PATHNET_INLINED {
                  const Block to = out.part(rows, columns);
                  if (accumulate) prefetch_tile<vecs>(to);
                  Tile<vecs> tile = multiply_tile<vecs>(strip, right.columns_in(columns));
                  if (accumulate) add_to(tile, to);
                  store(to, tile);
                });
}

inline void matmul(Left left, ConstBlock right, Block out, bool accumulate) {
  Prefetcher nothing;
  matmul(left, right, out, accumulate, nothing);
}

// Adds strip . right[c] to column c of `out`. The terms lie on the lanes, so no lane is idle
// however few the columns are, but each result takes a sum across the lanes.
inline void add_dot_products(const Strip& strip, ConstBlock right, Block out) {
  const Index depth = right.columns;
  for (Index c = 0; c < right.rows; c += 2) {
    const In first = right[c], second = right[std::min(c + 1, right.rows - 1)];
    Vec sum[kTileRows][2] = {};
    const auto add = [&](Index t, Index count) PATHNET_INLINED {
      const Vec a = load(first + t, count), b = load(second + t, count);
#pragma GCC unroll 6
      for (int r = 0; r < kTileRows; ++r) {
        const Vec factor = in_register(load(strip.row[r] + t, count));
        sum[r][0] += factor * a, sum[r][1] += factor * b;
      }
    };
    Index t = 0;
    for (; t + kLanes <= depth; t += kLanes) add(t, kLanes);
    if (t < depth) add(t, depth - t);
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r)
      for (int i = 0; i < 2 && r < out.rows; ++i) out[r][c + i] += sum_lanes(sum[r][i]);
  }
}

inline void add_dot_products(ConstBlock left, ConstBlock right, Block out) {
  for (Index r = 0; r < left.rows; r += kTileRows) {
    const Range rows = at_most(kTileRows, r, left.rows);
    add_dot_products(Left::plain(left).strip(rows), right, out.rows_in(rows));
  }
}

// How many of the last columns are better left to add_dot_products. A tile one vector wide takes as
// long as one of two.
constexpr Index dot_product_columns(Index columns, Index depth) {
  const Index last = columns % (2 * kLanes);
  return round_up(last, 2) * (depth + 12 * kLanes) < 2 * kLanes * depth * 0.9 ? last : 0;
}

}  // namespace pathnet
