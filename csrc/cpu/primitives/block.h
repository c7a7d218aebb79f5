// Views of row-major matrices, and of parts of them.
//
// In the checked build a view can reach only its own rows and columns. A kernel that spills from
// one part of an array into the next therefore aborts, though it stays inside the array.
#pragma once

#include "simd.h"

namespace pathnet {

struct Range {
  Index begin, size;

  Index end() const { return begin + size; }
  Range shifted(Index offset) const { return {begin + offset, size}; }
};

// The items from `begin` up to `end`, but at most `most` of them.
constexpr Range at_most(Index most, Index begin, Index end) {
  return {begin, std::min(most, end - begin)};
}

template <class T>
struct View {
  Ptr<T> data;
  Index rows, columns, stride;
  Index room;  // how far each row may be accessed: its columns, and any padding that it owns

  operator View<const T>() const { return {data, rows, columns, stride, room}; }

  PATHNET_INLINE Ptr<T> operator[](Index row) const {
    return narrowed(data + row * stride, 0 <= row && row < rows ? room : 0);
  }

  // Only a part that has the last column owns the padding after it.
  PATHNET_INLINE View part(Range own_rows, Range own_columns) const {
    check_range(own_rows.begin, own_rows.size, rows);
    check_range(own_columns.begin, own_columns.size, columns);
    return {data + own_rows.begin * stride + own_columns.begin, own_rows.size, own_columns.size,
            stride, own_columns.end() == columns ? room - own_columns.begin : own_columns.size};
  }

  PATHNET_INLINE View rows_in(Range own) const { return part(own, {0, columns}); }
  PATHNET_INLINE View columns_in(Range own) const { return part({0, rows}, own); }
};

using Block = View<float>;
using ConstBlock = View<const float>;

// A contiguous matrix, with no padding.
template <class Pointer>
PATHNET_INLINE auto matrix(Pointer data, Index rows, Index columns) {
  using T = std::remove_reference_t<decltype(data[0])>;
  return View<T>{data, rows, columns, columns, columns};
}

// The same, for one of the caller's arrays. `data` may be null.
template <class T>
PATHNET_INLINE View<T> matrix_at(T* data, Index rows, Index columns) {
  return matrix(bounded(data, rows * columns), rows, columns);
}

// Scratch memory whose rows take whole vectors, and whole cache lines if `stride` allows.
PATHNET_INLINE Block padded(Out data, Index rows, Index columns, Index stride) {
  check_range(0, round_up(columns, kLanes), stride);
  return {data, rows, columns, stride, std::min(round_up(columns, kLine), stride)};
}

PATHNET_INLINE Block padded(Out data, Index rows, Index columns) {
  return padded(data, rows, columns, round_up(columns, kLine));
}

// `block` must be padded.
PATHNET_INLINE void zero(Block block) {
  for (Index r = 0; r < block.rows; ++r)
    for (Index c = 0; c < block.columns; c += kLanes) store(block[r] + c, Vec{});
}

// Copies `from` into the padded block `to`, or adds it. Zeros fill each row's last vector.
PATHNET_INLINE void copy(ConstBlock from, Block to, bool accumulate = false) {
  for (Index r = 0; r < from.rows; ++r) {
    for (Index c = 0; c < from.columns; c += kLanes) {
      const Vec value = load(from[r] + c, from.columns - c);
      store(to[r] + c, accumulate ? load(to[r] + c) + value : value);
    }
  }
}

// Writes the transpose of `from` to the padded block `to`. Zeros fill each row's last vector.
PATHNET_INLINE void transpose(ConstBlock from, Block to) {
  const auto transpose_rows = [&](Index first, Index count) PATHNET_INLINED {
    In row[kLanes];
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r) row[r] = from[first + std::min<Index>(r, count - 1)];
    const auto put = [&](Index c, Vec column) PATHNET_INLINED {
      store(to[c] + first, count < kLanes ? (Vec)((IntVec)column & first_lanes(count)) : column);
    };
    Index c = 0;
    for (; c + 4 <= from.columns; c += 4) {
      Vec columns[4];
      load_columns(row, c, columns);
      for (int i = 0; i < 4; ++i) put(c + i, columns[i]);
    }
    for (; c < from.columns; ++c) {
      Vec column;
      for (int r = 0; r < kLanes; ++r) column[r] = row[r][c];
      put(c, column);
    }
  };
  Index first = 0;
  for (; first + kLanes <= from.rows; first += kLanes) transpose_rows(first, kLanes);
  if (first < from.rows) transpose_rows(first, from.rows - first);
}

// A matrix, seen with a column of ones after its last and with zeros after that. The ones make the
// bias's gradient one more column of the weights' gradient.
struct WithOnes {
  ConstBlock block;

  PATHNET_INLINE Vec at(Index row, Index column) const {
    const Index left = block.columns - column;
    if (left >= kLanes) return load(block[row] + column);
    if (left < 0) return Vec{};
    const Vec one = (Vec)((IntVec)splat(1) & first_lanes(left + 1) & ~first_lanes(left));
    return left ? load(block[row] + column, left) + one : one;
  }
};

}  // namespace pathnet
