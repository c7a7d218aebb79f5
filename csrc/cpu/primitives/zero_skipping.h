// z = W x^T over the nonzero inputs only.
//
// Neurons lie on the vector lanes. A slice of the weights is transposed into L1, and each of a
// sample's nonzeros then adds one row of that slice to the sample's sums.
#pragma once

#include "listed_matmul.h"

namespace pathnet {

// The fraction of x that is not zero, estimated from a few evenly spaced rows unless it is known.
inline double density(ConstBlock x, double known) {
  if (known >= 0) return known;
  const Index rows = std::min<Index>(ceil_div(x.rows, 8), 16);
  Index found = 0;
  for (Index i = 0; i < rows; ++i) {
    const In row = x[i * x.rows / rows];
    int in_row = 0;
    for (Index t = 0; t < x.columns; ++t) in_row += row[t] != 0;
    found += in_row;
  }
  return 1.0 * found / (rows * x.columns);
}

// Its time over a dense matmul's, with the transposes of the weights and of the result.
inline double skipping_time(double density, Index neurons, Index samples, Index d) {
  return listed_time(density, std::min<Index>(d, kListTerms), neurons) + 8.0 / samples + 8.0 / d;
}

// One thread's scratch memory.
class SkippingMatmul {
 public:
  SkippingMatmul(Index most_samples, Index d)
      : depths_(d, kListTerms, kLine),
        lists_(depths_.count() * most_samples),
        slice_(1),
        sums_(most_samples * kListColumns) {}

  void set_samples(ConstBlock x) {
    x_ = x;
    for (Index chunk = 0; chunk < depths_.count(); ++chunk) {
      const Range terms = depths_[chunk];
      for (Index i = 0; i < x.rows; ++i) lists(chunk)[i] = list_of(x[i] + terms.begin, terms.size);
    }
  }

  // Multiplies at most kListColumns rows of weights, and fetches as many for the next call.
  // False leaves `z` as it was: a row is not finite, and a skipped 0 * inf should be NaN.
  bool run(ConstBlock weights, bool squares, Block z) {
    const Index neurons = weights.rows;
    const Block sums = padded(sums_.get(), x_.rows, neurons, kListColumns);
    zero(norms_.get(), kListColumns);
    for (Index chunk = 0; chunk < depths_.count(); ++chunk) {
      const Range terms = depths_[chunk], next = depths_[(chunk + 1) % depths_.count()];
      const Block slice = slice_[0].view(terms.size, neurons);
      transpose(weights.columns_in(terms), slice);
      add_norms(slice, squares);
      const In next_slice = next.begin ? weights[0] + next.begin : weights[neurons];
      listed_matmul(x_.columns_in(terms), lists(chunk), slice, sums, chunk > 0,
                    {next_slice, neurons, next.size, weights.stride});
    }
    if (!all_finite(norms_.get(), neurons)) return false;
    transpose(sums, z);
    return true;
  }

  // The sums of the magnitudes in the last call's rows, or of their squares.
  In row_norms() const { return norms_.get(); }

 private:
  Ptr<List> lists(Index chunk) const { return narrowed(lists_.get() + chunk * x_.rows, x_.rows); }

  PATHNET_INLINE void add_norms(ConstBlock slice, bool squares) {
    constexpr int kWays = 4;
    for (Index c = 0; c < slice.columns; c += kLanes) {
      const auto term = [&](Index t) {
        const Vec value = load(slice[t] + c);
        return squares ? value * value : magnitude(value);
      };
      Vec sum[kWays] = {};
      Index t = 0;
      for (; t + kWays <= slice.rows; t += kWays)
        for (int way = 0; way < kWays; ++way) sum[way] += term(t + way);
      for (; t < slice.rows; ++t) sum[0] += term(t);
      store(norms_.get() + c, load(norms_.get() + c) + ((sum[0] + sum[1]) + (sum[2] + sum[3])));
    }
  }

  Blocks depths_;
  Buffer<List> lists_;   // (chunks of the inputs, samples)
  Buffer<Slice> slice_;  // one, of (inputs, neurons)
  Buffer<float> sums_;   // (samples, neurons)
  ConstBlock x_ = {};
  Array<float, kListColumns> norms_;
};

}  // namespace pathnet
