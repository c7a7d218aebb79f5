// out[r][c] (+)= sum over t of left[r][t] * right[t][c], on blocks that fit the cache.
//
// The left operand is broadcast from where it lies, so the weights are never repacked. One
// register tile owns kTileRows rows and one panel of columns.
#pragma once

#include "tasks.h"

namespace pathnet {

constexpr int kTileRows = 6;
constexpr int kTileVecs = kLanes == 16 ? 4 : 2;  // 24 of 32 registers, or 12 of 16
constexpr int kPanel = kTileVecs * kLanes;

// Element (r, t) is data[r * row_stride + t * step].
struct Left {
  const float* data;
  Index row_stride, step;
};

// Element (t, c) is data[c / kPanel * panel_stride + t * step + c % kPanel]. Rows are readable
// up to a whole vector.
struct Right {
  const float* data;
  Index step, panel_stride;

  static Right packed(const float* data, Index depth) { return {data, kPanel, depth * kPanel}; }
  static Right plain(const float* data, Index stride) { return {data, stride, kPanel}; }
};

// A block of scratch memory, with room for whole tiles.
struct Block {
  float* data;
  Index stride;
  float* operator[](Index row) const { return data + row * stride; }
};

template <int Vecs>
void multiply_tile(Left left, Index rows, const float* right, Index right_step, Index depth,
                   Block out, bool accumulate) {
  // Rows past the end repeat the last one, and land in the block's padding.
  const float* row[kTileRows];
  for (int r = 0; r < kTileRows; ++r)
    row[r] = left.data + std::min<Index>(r, rows - 1) * left.row_stride;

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
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; ++v) {
      float* to = out[r] + v * kLanes;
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
                     bool accumulate) {
  for (Index r = 0; r < rows; r += kTileRows) {
    const Left strip{left.data + r * left.row_stride, left.row_stride, left.step};
    for (Index c = 0; c < columns; c += kPanel)
      multiply_panel(strip, rows - r, right, c, columns, depth, {out[r], out.stride}, accumulate);
  }
}

// Packs the transpose of `count` rows of `depth` floats for Right::packed, padded with zeros.
inline void pack_transposed(const float* from, Index count, Index depth, float* to) {
  using Quad = float __attribute__((vector_size(16)));
  for (Index i = 0; i < round_up(count, kLanes); i += 4) {
    float* column = to + i / kPanel * depth * kPanel + i % kPanel;
    Index t = 0;
    for (; i + 4 <= count && t + 4 <= depth; t += 4) {
      Quad q[4];
      for (int r = 0; r < 4; ++r) std::memcpy(&q[r], from + (i + r) * depth + t, sizeof(Quad));
      const Quad low01{q[0][0], q[1][0], q[0][1], q[1][1]};
      const Quad low23{q[2][0], q[3][0], q[2][1], q[3][1]};
      const Quad high01{q[0][2], q[1][2], q[0][3], q[1][3]};
      const Quad high23{q[2][2], q[3][2], q[2][3], q[3][3]};
      const Quad turned[4] = {{low01[0], low01[1], low23[0], low23[1]},
                              {low01[2], low01[3], low23[2], low23[3]},
                              {high01[0], high01[1], high23[0], high23[1]},
                              {high01[2], high01[3], high23[2], high23[3]}};
      for (int r = 0; r < 4; ++r) std::memcpy(column + (t + r) * kPanel, &turned[r], sizeof(Quad));
    }
    for (; t < depth; ++t)
      for (int r = 0; r < 4; ++r)
        column[t * kPanel + r] = i + r < count ? from[(i + r) * depth + t] : 0;
  }
}

// A row-major matrix of d columns, seen with a column d of ones and zeros after that. The ones
// make the bias's gradient one more column of the weights' gradient.
struct Source {
  const float* data;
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
inline void pack(Source source, Range rows, Range columns, float* to) {
  for (Index t = 0; t < rows.size; ++t)
    for (Index c = 0; c < columns.size; c += kLanes)
      store(to + (c / kPanel * rows.size + t) * kPanel + c % kPanel,
            source.at(rows.begin + t, columns.begin + c));
}

}  // namespace pathnet
