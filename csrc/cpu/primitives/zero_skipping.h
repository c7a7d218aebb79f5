// z = W x^T over the nonzero inputs only.
//
// Neurons lie on the vector lanes. A tile of the weights is transposed into L1, and each of a
// sample's nonzeros then adds one line of that tile to the sample's sums.
#pragma once

#include <vector>

#include "listed_product.h"

namespace pathnet {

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

// Its time over a dense product's, with the transposes of the weights and of the result.
inline double skipping_time(double density, Index neurons, Index samples, Index d) {
  return listed_time(density, std::min<Index>(d, kListTerms), neurons) + 8.0 / samples + 8.0 / d;
}

// One thread's scratch memory.
class SkippingProduct {
 public:
  SkippingProduct(Index most_samples, Index d)
      : d_(d),
        depths_(d, kListTerms, kLine),
        lists_(depths_.count() * most_samples),
        tile_(kListTerms * kListColumns),
        sums_(most_samples * kListColumns) {}

  void set_samples(In x, Index count) {
    x_ = x, count_ = count;
    for (Index chunk = 0; chunk < depths_.count(); ++chunk) {
      const Range terms = depths_[chunk];
      for (Index i = 0; i < count; ++i)
        lists_[chunk * count + i] = list_of(x + i * d_ + terms.begin, terms.size);
    }
  }

  // Multiplies at most kListColumns rows of weights, and fetches as many for the next call.
  // False leaves `z` as it was: a row is not finite, and a skipped 0 * inf should be NaN.
  bool run(In weights, Index rows, bool squares, Block z) {
    const Block sums{sums_.get(), kListColumns};
    zero(norms_.get(), kListColumns);
    for (Index chunk = 0; chunk < depths_.count(); ++chunk) {
      const Range terms = depths_[chunk], next = depths_[(chunk + 1) % depths_.count()];
      transpose(weights + terms.begin, d_, rows, terms.size, {tile_.get(), kListColumns});
      add_norms(rows, terms.size, squares);
      multiply_listed({lists_.get() + chunk * count_, x_ + terms.begin, d_, count_}, tile_.get(),
                      rows, sums, chunk > 0,
                      {weights + (next.begin ? next.begin : rows * d_), rows, next.size, d_});
    }
    for (Index r = 0; r < rows; ++r)
      if (!std::isfinite(norms_[r])) return false;
    transpose(sums.data, sums.stride, count_, rows, z);
    return true;
  }

  // The sums of the magnitudes in the last call's rows, or of their squares.
  In row_norms() const { return norms_.get(); }

 private:
  void add_norms(Index rows, Index depth, bool squares) {
    constexpr int kWays = 4;
    for (Index r = 0; r < rows; r += kLanes) {
      const auto term = [&](Index t) {
        const Vec value = load(tile_.get() + t * kListColumns + r);
        return squares ? value * value : magnitude(value);
      };
      Vec sum[kWays] = {};
      Index t = 0;
      for (; t + kWays <= depth; t += kWays)
        for (int way = 0; way < kWays; ++way) sum[way] += term(t + way);
      for (; t < depth; ++t) sum[0] += term(t);
      store(norms_.get() + r, load(norms_.get() + r) + ((sum[0] + sum[1]) + (sum[2] + sum[3])));
    }
  }

  Index d_;
  Blocks depths_;
  Buffer<List> lists_;  // (chunks of the inputs, samples)
  Buffer<float> tile_;  // (inputs, neurons)
  Buffer<float> sums_;  // (samples, neurons)
  In x_ = {};
  Index count_ = 0;
  Array<float, kListColumns> norms_;
};

// One for each thread, or none where the dense product is the faster.
inline std::vector<SkippingProduct> skipping_products(bool pays, int threads, Index most_samples,
                                                      Index d) {
  std::vector<SkippingProduct> products;
  for (int thread = 0; pays && thread < threads; ++thread) products.emplace_back(most_samples, d);
  return products;
}

}  // namespace pathnet
