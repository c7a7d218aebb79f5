// out[r][c] (+)= sum over t of left[r][t] * right[t][c], over the nonzero right[t][c] only.
//
// Rows lie on the vector lanes. A tile of the left operand is transposed into L1, and each nonzero
// then adds one line of that tile to its column's sums.
#pragma once

#include <vector>

#include "product.h"

namespace pathnet {

constexpr int kSparseVecs = 8;  // eight sums in flight hide the latency of a multiply-add
constexpr int kSparseRows = kSparseVecs * kLanes;
constexpr int kSparseDepth = 24 * 1024 / (kSparseRows * sizeof(float));

// The share of x that is not zero, estimated from a few evenly spaced rows.
inline double density(const float* x, Index n, Index d) {
  const Index rows = std::min<Index>(ceil_div(n, 8), 16);
  Index found = 0;
  for (Index i = 0; i < rows; ++i) {
    const float* row = x + i * n / rows * d;
    int in_row = 0;
    for (Index t = 0; t < d; ++t) in_row += row[t] != 0;
    found += in_row;
  }
  return 1.0 * found / (rows * d);
}

// The terms are shares of a dense product's time, measured with AVX2: the multiply-adds, the loops
// around them, listing the nonzeros, and transposing the left operand and the result. AVX-512 speeds
// up the dense product more than this one, which then breaks even at about 0.75.
inline bool skipping_zeros_pays(double density, Index rows, Index columns, Index depth) {
  const double time = 1.2 * density + 0.12 + 32.0 / rows + 8.0 / columns + 8.0 / depth;
  return time < (kLanes > 8 ? 0.6 : 0.9);
}

// One thread's scratch memory for right operands of at most this size.
class SparseProduct {
 public:
  SparseProduct(Index most_columns, Index most_depth)
      : entries_(most_columns * most_depth),
        starts_(most_columns * ceil_div(most_depth, kSparseDepth) + 1),
        tile_(kSparseDepth * kSparseRows),
        sums_(most_columns * kSparseRows) {}

  // Lists the nonzeros of right(t, c), by chunk of the depth and then by column. NaN is one.
  template <class Element>
  void set_right(Index columns, Index depth, Element right) {
    columns_ = columns, depths_ = Blocks(depth, kSparseDepth, kLine);
    Nonzero *entry = entries_.get(), **start = starts_.get();
    for (Index chunk = 0; chunk < depths_.count(); ++chunk) {
      const Range terms = depths_[chunk];
      for (Index c = 0; c < columns; ++c) {
        *start++ = entry;
        for (Index t = 0; t < terms.size; ++t) {
          const float value = right(terms.begin + t, c);
          *entry = {value, static_cast<std::uint32_t>(t * kSparseRows)};
          entry += value != 0;
        }
      }
    }
    *start = entry;
  }

  // Multiplies at most kSparseRows rows, and fetches `rows_after` more for the next call.
  // False leaves `out` as it was: a row is not finite, and a skipped 0 * inf should be NaN.
  bool run(const float* left, Index stride, Index rows, Index rows_after, Block out,
           bool accumulate, Prefetcher* later = nullptr) {
    if (rows < kSparseRows) std::fill_n(tile_.get(), kSparseDepth * kSparseRows, 0.0f);
    std::fill_n(sums_.get(), columns_ * kSparseRows, 0.0f);
    std::fill_n(norms_, kSparseRows, 0.0f);
    const Index lines = ceil_div(kSparseRows * kSparseDepth / kLine, columns_);
    for (Index chunk = 0; chunk < depths_.count(); ++chunk) {
      const Range terms = depths_[chunk], next = depths_[(chunk + 1) % depths_.count()];
      transpose(left + terms.begin, stride, rows, terms.size, {tile_.get(), kSparseRows});
      add_norms(terms.size);

      Prefetcher prefetcher;
      if (next.begin)
        prefetcher.add(left + next.begin, rows, next.size, stride);
      else if (rows_after)
        prefetcher.add(left + rows * stride, rows_after, next.size, stride);
      Nonzero* const* starts = &starts_[chunk * columns_];
      for (Index c = 0; c < columns_; ++c) {
        prefetcher.advance(lines);
        if (later) later->advance(ceil_div(kSparseRows / kLine, depths_.count()));
        add_lines(starts[c], starts[c + 1], &sums_[c * kSparseRows]);
      }
    }
    if (!std::all_of(norms_, norms_ + rows, [](float norm) { return std::isfinite(norm); }))
      return false;
    transpose(sums_.get(), kSparseRows, columns_, rows, out, accumulate);
    return true;
  }

  // The l1 norms of the last call's rows.
  const float* row_norms() const { return norms_; }

 private:
  struct Nonzero {
    float value;
    std::uint32_t offset;  // of its line in the tile
  };

  void add_norms(Index depth) {
    Vec sum[kSparseVecs] = {};
    for (Index t = 0; t < depth; ++t) {
#pragma GCC unroll 8
      for (int v = 0; v < kSparseVecs; ++v)
        sum[v] += magnitude(load(&tile_[t * kSparseRows + v * kLanes]));
    }
    add_to(norms_, sum);
  }

  PATHNET_INLINE void add_lines(const Nonzero* entry, const Nonzero* end, float* out) const {
    if (entry == end) return;
    Vec sum[kSparseVecs] = {};
    for (; entry != end; ++entry) {
      const Vec factor = splat(entry->value);
      const float* line = &tile_[entry->offset];
#pragma GCC unroll 8
      for (int v = 0; v < kSparseVecs; ++v) sum[v] += factor * load(line + v * kLanes);
    }
    add_to(out, sum);
  }

  static PATHNET_INLINE void add_to(float* out, const Vec (&sum)[kSparseVecs]) {
#pragma GCC unroll 8
    for (int v = 0; v < kSparseVecs; ++v) store(out + v * kLanes, load(out + v * kLanes) + sum[v]);
  }

  Buffer<Nonzero> entries_;
  Buffer<Nonzero*> starts_;  // (chunks, columns), and the end
  Buffer<float> tile_;       // (depth, rows)
  Buffer<float> sums_;       // (columns, rows)
  Index columns_ = 0;
  Blocks depths_{0, 1, 1};
  alignas(64) float norms_[kSparseRows];
};

// One for each thread, or none where the dense product is the faster.
inline std::vector<SparseProduct> sparse_products(bool pays, int threads, Index most_columns,
                                                  Index most_depth) {
  std::vector<SparseProduct> products;
  for (int thread = 0; pays && thread < threads; ++thread)
    products.emplace_back(most_columns, most_depth);
  return products;
}

}  // namespace pathnet
