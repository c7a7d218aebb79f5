// out[r][c] (+)= sum over t of left[r][t] * right[t][c], on blocks that fit the cache.
//
// The left operand is broadcast from where it lies, so the weights are never repacked. One
// register tile owns kTileRows rows and one panel of columns.
#pragma once

#include "prefetcher.h"
#include "tasks.h"

namespace pathnet {

constexpr int kTileRows = 6;
constexpr int kTileVecs = kRegisters / 8;  // the sums take 24 of 32 registers, or 12 of 16
constexpr int kPanel = kTileVecs * kLanes;

// Element (r, t) is data[r * row_stride + t * step].
struct Left {
  In data;
  Index row_stride, step;
};

// Element (t, c) is data[c / kPanel * panel_stride + t * step + c % kPanel]. Rows are readable
// up to a whole vector.
struct Right {
  In data;
  Index step, panel_stride;

  static Right packed(In data, Index depth) { return {data, kPanel, depth * kPanel}; }
  static Right plain(In data, Index stride) { return {data, stride, kPanel}; }
};

// A block of scratch memory, with room for whole tiles.
struct Block {
  Out data;
  Index stride;
  Out operator[](Index row) const { return data + row * stride; }
};

template <int Vecs>
void multiply_tile(Left left, Index rows, In right, Index right_step, Index depth, Block out,
                   bool accumulate) {
  // Rows past the end repeat the last one, and are not stored.
  In row[kTileRows];
  for (int r = 0; r < kTileRows; ++r)
    row[r] = left.data + std::min<Index>(r, rows - 1) * left.row_stride;

  for (int r = 0; r < kTileRows; ++r)
    for (int c = 0; c < Vecs * kLanes; c += kLine) prefetch<3>(out[r] + c);

  Vec sum[kTileRows][Vecs] = {};
#pragma GCC unroll 4
  for (Index t = 0; t < depth; ++t) {
    Vec column[Vecs];
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; ++v) column[v] = load(right + t * right_step + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r) {
      const Vec factor = splat(row[r][t * left.step]);
#pragma GCC unroll 4
      for (int v = 0; v < Vecs; ++v) sum[r][v] += factor * column[v];
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kTileRows; ++r) {
    if (r >= rows) break;
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; ++v) {
      const Out to = out[r] + v * kLanes;
      store(to, accumulate ? load(to) + sum[r][v] : sum[r][v]);
    }
  }
}

// One tile of the product, at column `column` of `columns`.
template <int Vecs = kTileVecs>
PATHNET_INLINE void multiply_panel(Left left, Index rows, Right right, Index column, Index columns,
                                   Index depth, Block out, bool accumulate) {
  if constexpr (Vecs > 1) {
    if (columns - column <= (Vecs - 1) * kLanes)
      return multiply_panel<Vecs - 1>(left, rows, right, column, columns, depth, out, accumulate);
  }
  multiply_tile<Vecs>(left, rows, right.data + column / kPanel * right.panel_stride, right.step,
                      depth, {out.data + column, out.stride}, accumulate);
}

inline void multiply(Left left, Index rows, Right right, Index columns, Index depth, Block out,
                     bool accumulate, Prefetcher later = {}) {
  later.spread(ceil_div(rows, kTileRows));
  for (Index r = 0; r < rows; r += kTileRows) {
    const Left strip{left.data + r * left.row_stride, left.row_stride, left.step};
    later.advance();
    for (Index c = 0; c < columns; c += kPanel) {
      multiply_panel(strip, rows - r, right, c, columns, depth, {out[r], out.stride}, accumulate);
    }
  }
}

// Adds the same for a few columns, whose terms are contiguous and lie on the lanes. No lane is then
// idle, but each result takes a sum across them.
inline void multiply_few(In left, Index rows, In right, Range columns, Index stride, Index depth,
                         Block out) {
  In row[kTileRows];
  for (int r = 0; r < kTileRows; ++r) row[r] = left + std::min<Index>(r, rows - 1) * stride;
  for (Index c = columns.begin; c < columns.end(); c += 2) {
    const In first = right + c * stride, second = c + 1 < columns.end() ? first + stride : first;
    Vec sum[kTileRows][2] = {};
    const auto add = [&](Index t, Index count) __attribute__((always_inline)) {
      const Vec a = load(first + t, count), b = load(second + t, count);
#pragma GCC unroll 6
      for (int r = 0; r < kTileRows; ++r) {
        const Vec factor = in_register(load(row[r] + t, count));
        sum[r][0] += factor * a, sum[r][1] += factor * b;
      }
    };
    Index t = 0;
    for (; t + kLanes <= depth; t += kLanes) add(t, kLanes);
    if (t < depth) add(t, depth - t);
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r)
      for (int i = 0; i < 2; ++i) out[r][c + i] += sum_lanes(sum[r][i]);
  }
}

// How many of the last columns are better left to multiply_few. A tile one vector wide takes as
// long as one of two.
constexpr Index few_columns(Index columns, Index depth) {
  const Index last = columns % (2 * kLanes);
  return round_up(last, 2) * (depth + 12 * kLanes) < 2 * kLanes * depth * 0.9 ? last : 0;
}

// to[t][i] (+)= from[i * stride + t], for i < count and t < depth. Zeros fill the last vector.
PATHNET_INLINE void transpose(In from, Index stride, Index count, Index depth, Block to,
                              bool accumulate = false) {
  for (Index i = 0; i < count; i += kLanes) {
    const Index rows = std::min<Index>(kLanes, count - i);
    In row[kLanes];
    for (int r = 0; r < kLanes; ++r) row[r] = from + (i + std::min<Index>(r, rows - 1)) * stride;
    const IntVec kept = first_lanes(rows);
    const auto put = [&](Index t, Vec column) __attribute__((always_inline)) {
      column = (Vec)((IntVec)column & kept);
      store(to[t] + i, accumulate ? load(to[t] + i) + column : column);
    };
    Index t = 0;
    for (; t + 4 <= depth; t += 4) {
      Vec columns[4];
      load_columns(row, t, columns);
      for (int c = 0; c < 4; ++c) put(t + c, columns[c]);
    }
    for (; t < depth; ++t) {
      Vec column;
      for (int r = 0; r < kLanes; ++r) column[r] = row[r][t];
      put(t, column);
    }
  }
}

// The floats that a packed operand takes: its last panel is whole too.
constexpr Index packed_size(Index columns, Index depth) {
  return round_up(columns, kPanel) * depth;
}

// Packs the transpose of `count` rows of `depth` floats for Right::packed.
inline void pack_transposed(In from, Index count, Index depth, Out to) {
  for (Index i = 0; i < count; i += kPanel)
    transpose(from + i * depth, depth, std::min<Index>(kPanel, count - i), depth,
              {to + i * depth, kPanel});
}

// A row-major matrix of d columns, seen with a column d of ones and zeros after that. The ones
// make the bias's gradient one more column of the weights' gradient.
struct Source {
  In data;
  Index d;

  PATHNET_INLINE Vec at(Index row, Index column) const {
    const Index left = d - column;
    if (left >= kLanes) return load(data + row * d + column);
    if (left < 0) return Vec{};
    const Vec one = (Vec)((IntVec)splat(1) & first_lanes(left + 1) & ~first_lanes(left));
    return left ? load(data + row * d + column, left) + one : one;
  }
};

// Packs a block of `source` for Right::packed.
inline void pack(Source source, Range rows, Range columns, Out to) {
  for (Index t = 0; t < rows.size; ++t)
    for (Index c = 0; c < columns.size; c += kLanes)
      store(to + (c / kPanel * rows.size + t) * kPanel + c % kPanel,
            source.at(rows.begin + t, columns.begin + c));
}

}  // namespace pathnet
