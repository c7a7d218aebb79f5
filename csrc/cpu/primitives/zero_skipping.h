// out[r][c] (+)= sum over t of left[r][t] * right[t][c], over the nonzero right[t][c] only.
//
// Rows lie on the vector lanes. A tile of the left operand is transposed into L1, and each nonzero
// then adds one line of that tile to its column's sums.
#pragma once

#include <vector>

#include "product.h"

namespace pathnet {

constexpr int kSkipVecs = 8;  // eight sums in flight hide the latency of a multiply-add
constexpr int kSkipRows = kSkipVecs * kLanes;
constexpr int kSkipDepth = 24 * 1024 / (kSkipRows * sizeof(float));

// The fraction of x that is not zero, estimated from a few evenly spaced rows unless it is known.
inline double density(In x, Index n, Index d, double known) {
  if (known >= 0) return known;
  const Index rows = std::min<Index>(ceil_div(n, 8), 16);
  Index found = 0;
  for (Index i = 0; i < rows; ++i) {
    const In row = x + i * n / rows * d;
    int in_row = 0;
    for (Index t = 0; t < d; ++t) in_row += row[t] != 0;
    found += in_row;
  }
  return 1.0 * found / (rows * d);
}

// The terms are fractions of a dense product's time, measured with AVX2: the multiply-adds, the
// loops around them, listing the nonzeros, and transposing the left operand and the result. AVX-512
// speeds up the dense product more than this one, which then breaks even at about 0.75.
inline bool skipping_zeros_pays(double density, Index rows, Index columns, Index depth) {
  const double time = 1.2 * density + 0.12 + 32.0 / rows + 8.0 / columns + 8.0 / depth;
  return time < (kLanes > 8 ? 0.6 : 0.9);
}

// One thread's scratch memory for right operands of at most this size.
class SkippingProduct {
 public:
  SkippingProduct(Index most_columns, Index most_depth)
      : entries_(most_columns * most_depth),
        starts_(most_columns * ceil_div(most_depth, kSkipDepth) + 1),
        tile_(kSkipDepth * kSkipRows),
        sums_(most_columns * kSkipRows) {}

  // Lists the nonzeros of right(t, c), by chunk of the depth and then by column. NaN is one.
  template <class Element>
  void set_right(Index columns, Index depth, Element right) {
    columns_ = columns, depths_ = Blocks(depth, kSkipDepth, kLine);
    const Ptr<Nonzero> entries = entries_.get();
    Index list = 0, entry = 0;
    for (Index chunk = 0; chunk < depths_.count(); ++chunk) {
      const Range terms = depths_[chunk];
      for (Index c = 0; c < columns; ++c) {
        starts_[list++] = entry;
        for (Index t = 0; t < terms.size; ++t) {
          const float value = right(terms.begin + t, c);
          entries[entry] = {value, static_cast<std::uint32_t>(t * kSkipRows)};
          entry += value != 0;
        }
      }
    }
    starts_[list] = entry;
  }

  // Multiplies at most kSkipRows rows, and fetches `rows_after` more for the next call.
  // False leaves `out` as it was: a row is not finite, and a skipped 0 * inf should be NaN.
  bool run(In left, Index stride, Index rows, Index rows_after, Block out, bool accumulate,
           Prefetcher* later = nullptr) {
    if (rows < kSkipRows) zero(tile_.get(), kSkipDepth * kSkipRows);
    zero(sums_.get(), columns_ * kSkipRows);
    zero(norms_.get(), kSkipRows);
    const Index lines = ceil_div(kSkipRows * kSkipDepth / kLine, columns_);
    for (Index chunk = 0; chunk < depths_.count(); ++chunk) {
      const Range terms = depths_[chunk], next = depths_[(chunk + 1) % depths_.count()];
      transpose(left + terms.begin, stride, rows, terms.size, {tile_.get(), kSkipRows});
      add_norms(terms.size);

      Prefetcher prefetcher;
      if (next.begin)
        prefetcher.add(left + next.begin, rows, next.size, stride);
      else if (rows_after)
        prefetcher.add(left + rows * stride, rows_after, next.size, stride);
      const Ptr<Index> starts = starts_.get() + chunk * columns_;
      for (Index c = 0; c < columns_; ++c) {
        prefetcher.advance(lines);
        if (later) later->advance(ceil_div(kSkipRows / kLine, depths_.count()));
        add_lines(starts[c], starts[c + 1], sums_.get() + c * kSkipRows);
      }
    }
    for (Index r = 0; r < rows; ++r)
      if (!std::isfinite(norms_[r])) return false;
    transpose(sums_.get(), kSkipRows, columns_, rows, out, accumulate);
    return true;
  }

  // The sums of the magnitudes in the last call's rows, or of their squares.
  void square_norms(bool squares) { squares_ = squares; }
  In row_norms() const { return norms_.get(); }

 private:
  struct Nonzero {
    float value;
    std::uint32_t offset;  // of its line in the tile
  };

  void add_norms(Index depth) {
    Vec sum[kSkipVecs] = {};
    for (Index t = 0; t < depth; ++t) {
#pragma GCC unroll 8
      for (int v = 0; v < kSkipVecs; ++v) {
        const Vec value = load(tile_.get() + t * kSkipRows + v * kLanes);
        sum[v] += squares_ ? value * value : magnitude(value);
      }
    }
    add_to(norms_.get(), sum);
  }

  PATHNET_INLINE void add_lines(Index first, Index end, Out out) const {
    if (first == end) return;
    Vec sum[kSkipVecs] = {};
    for (Index entry = first; entry < end; ++entry) {
      const Vec factor = splat(entries_[entry].value);
      const In line = tile_.get() + entries_[entry].offset;
#pragma GCC unroll 8
      for (int v = 0; v < kSkipVecs; ++v) sum[v] += factor * load(line + v * kLanes);
    }
    add_to(out, sum);
  }

  static PATHNET_INLINE void add_to(Out out, const Vec (&sum)[kSkipVecs]) {
#pragma GCC unroll 8
    for (int v = 0; v < kSkipVecs; ++v) store(out + v * kLanes, load(out + v * kLanes) + sum[v]);
  }

  Buffer<Nonzero> entries_;
  Buffer<Index> starts_;  // (chunks, columns), and the end
  Buffer<float> tile_;    // (depth, rows)
  Buffer<float> sums_;    // (columns, rows)
  Index columns_ = 0;
  bool squares_ = false;
  Blocks depths_{0, 1, 1};
  Array<float, kSkipRows> norms_;
};

// One for each thread, or none where the dense product is the faster.
inline std::vector<SkippingProduct> skipping_products(bool pays, int threads, Index most_columns,
                                                      Index most_depth) {
  std::vector<SkippingProduct> products;
  for (int thread = 0; pays && thread < threads; ++thread)
    products.emplace_back(most_columns, most_depth);
  return products;
}

}  // namespace pathnet
