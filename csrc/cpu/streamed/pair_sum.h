// out[i] = sum over j of relu(l0[i] . r0[j])^p (l1[i] . r1[j]) ... (ls[i] . rs[j]) values[j],
// in float32 or float64, with no array of all the pairs (i, j).
//
// A task owns a panel of rows i, which lie on the vector lanes, and a range of terms j. It forms
// the pairs of a few dozen terms at a time, which stay in L1 for their matmul with the values.
#pragma once

#include "../primitives/matmul.h"
#include "../primitives/tasks.h"

namespace pathnet::streamed {

constexpr int kBlockTerms = 8 * kTileRows;
constexpr int kSpanTerms = 32 * kBlockTerms;  // summed apart, so that a long sum keeps its digits
constexpr int kTasksPerThread = 8;
constexpr int kMostChains = 8 / kTileVecs;  // eight sums in flight hide a multiply-add's latency

template <class T>
class Pass {
 public:
  static constexpr int kWide = sizeof(Vec) / sizeof(T);
  static constexpr int kRows = kTileVecs * kWide;

  Pass(const PairSum& sum, int threads)
      : sum_(sum),
        factors_(bounded(sum.factors, sum.factor_count)),
        values_(array(sum.values, sum.terms * sum.outputs)),
        width_(total_width()),
        threads_(threads_for(1.0 * sum.rows * sum.terms * (width_ + sum.outputs), threads)) {}

  void run() const {
    const Index panels = ceil_div(sum_.rows, kRows), size = sum_.rows * sum_.outputs;
    const Blocks ranges = Blocks(sum_.terms, round_up(sum_.terms, kBlockTerms), kBlockTerms)
                              .at_least(threads_ > 1 ? kTasksPerThread * threads_ / panels : 1);
    const PerThread<T> lefts(width_ * kRows, threads_);
    const PerThread<T> spans(sum_.outputs * kRows, threads_),
        totals(sum_.outputs * kRows, threads_);
    const Buffer<T> later((ranges.count() - 1) * size);
    const Ptr<T> out = bounded(static_cast<T*>(sum_.out), size);
    run_tasks(panels * ranges.count(), threads_, [&](Index task, int thread) {
      const Index first = task % panels * kRows, range = task / panels;
      const Range rows{first, std::min<Index>(kRows, sum_.rows - first)};
      pack(rows, lefts[thread]);
      sum_range(lefts[thread], ranges[range], spans[thread], totals[thread]);
      const Ptr<T> to = (range ? later.get() + (range - 1) * size : out) + first * sum_.outputs;
      for (Index i = 0; i < rows.size; ++i)
        for (Index o = 0; o < sum_.outputs; ++o)
          to[i * sum_.outputs + o] = totals[thread][o * kRows + i];
    });
    for (Index range = 1; range < ranges.count(); ++range)
      for (Index i = 0; i < size; ++i) out[i] += later[(range - 1) * size + i];
  }

 private:
  using V = VecOf<T>;
  using From = Ptr<const T>;
  static constexpr int kFurtherFactor = -1;

  static From array(const void* data, Index size) {
    return bounded(static_cast<const T*>(data), size);
  }

  static PATHNET_INLINE V get(From panel, Index row, int v) {
    V value;
    std::memcpy(&value, reach(panel + row * kRows + v * kWide, kWide), sizeof value);
    return value;
  }

  static PATHNET_INLINE void put(Ptr<T> panel, Index row, int v, V value) {
    std::memcpy(reach(panel + row * kRows + v * kWide, kWide), &value, sizeof value);
  }

  Index total_width() const {
    Index width = 0;
    for (Index f = 0; f < sum_.factor_count; ++f) width += factors_[f].width;
    return width;
  }

  // Each left operand's transpose, one after the other. Rows past the end repeat the last.
  void pack(Range rows, Ptr<T> to) const {
    for (Index f = 0; f < sum_.factor_count; ++f) {
      const Index width = factors_[f].width;
      const From left = array(factors_[f].left, sum_.rows * width);
      for (Index i = 0; i < kRows; ++i)
        for (Index t = 0; t < width; ++t)
          to[t * kRows + i] = left[(rows.begin + std::min(i, rows.size - 1)) * width + t];
      to = to + width * kRows;
    }
  }

  void sum_range(From lefts, Range terms, Ptr<T> span, Ptr<T> total) const {
    Array<T, kBlockTerms * kRows> pairs;
    zero(total, sum_.outputs * kRows);
    for (Index start = terms.begin; start < terms.end(); start += kSpanTerms) {
      const Index end = std::min(start + kSpanTerms, terms.end());
      zero(span, sum_.outputs * kRows);
      for (Index first = start; first < end; first += kBlockTerms) {
        const Range block{first, std::min<Index>(kBlockTerms, end - first)};
        form_pairs(lefts, block, pairs.get());
        for (Index o = 0; o < sum_.outputs; o += kTileRows) add_values(pairs.get(), block, o, span);
      }
      for (Index i = 0; i < sum_.outputs * kRows; ++i) total[i] += span[i];
    }
  }

  void form_pairs(From lefts, Range terms, Ptr<T> pairs) const {
    static constexpr decltype(&Pass::apply<0>) kByPower[] = {
        &Pass::apply<0>, &Pass::apply<1>, &Pass::apply<2>, &Pass::apply<3>, &Pass::apply<4>};
    (this->*kByPower[sum_.power])(factors_[0], lefts, terms, pairs);
    for (Index f = 1; f < sum_.factor_count; ++f) {
      lefts = lefts + factors_[f - 1].width * kRows;
      apply<kFurtherFactor>(factors_[f], lefts, terms, pairs);
    }
  }

  template <int Power>
  static PATHNET_INLINE V activation(V z) {
    if constexpr (Power == 0) return z <= 0 ? V{} : V{} + 1;  // as in PyTorch, NaN is active
    const V h = rectified(z), square = h * h;
    return Power == 1 ? h : Power == 2 ? square : Power == 3 ? square * h : square * square;
  }

  // The first factor starts the pairs, and each further one multiplies them. Every dot product is a
  // chain from zero in the order of its columns, so it has the same bits with the sides swapped.
  template <int Power>
  void apply(const Factor& factor, From left, Range terms, Ptr<T> pairs) const {
    const Index width = factor.width;
    const From right = array(factor.right, sum_.terms * width) + terms.begin * width;
    for (Index j = 0; j < terms.size; j += kTileRows) {
      From row[kTileRows];  // terms past the end repeat the last, and are never added
#pragma GCC unroll 6
      for (int r = 0; r < kTileRows; ++r) row[r] = right + std::min(j + r, terms.size - 1) * width;
      V z[kTileRows][kTileVecs] = {};
      Index t = 0;
      do {
#pragma GCC unroll 6
        for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 4
          for (int v = 0; v < kTileVecs; ++v) z[r][v] += row[r][t] * get(left, t, v);
        }
      } while (++t < width);
#pragma GCC unroll 6
      for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kTileVecs; ++v)
          put(pairs, j + r, v,
              Power == kFurtherFactor ? get(pairs, j + r, v) * z[r][v]
                                      : activation<Power>(z[r][v]));
      }
    }
  }

  // For the outputs from `first` on, as many as one register tile holds.
  template <int Outputs = kTileRows>
  void add_values(From pairs, Range terms, Index first, Ptr<T> sums) const {
    if constexpr (Outputs > 1) {
      if (sum_.outputs - first < Outputs) return add_values<Outputs - 1>(pairs, terms, first, sums);
    }
    const Index stride = sum_.outputs;
    const From values = values_ + terms.begin * stride + first;
    constexpr int kChains = std::max(1, kMostChains / Outputs);
    V sum[kChains][Outputs][kTileVecs] = {};
    const auto add = [&](Index j, int chain) PATHNET_INLINED {
#pragma GCC unroll 6
      for (int o = 0; o < Outputs; ++o) {
#pragma GCC unroll 4
        for (int v = 0; v < kTileVecs; ++v)
          sum[chain][o][v] += values[j * stride + o] * get(pairs, j, v);
      }
    };
    Index j = 0;
    for (; j + kChains <= terms.size; j += kChains) {
#pragma GCC unroll 4
      for (int chain = 0; chain < kChains; ++chain) add(j + chain, chain);
    }
    for (; j < terms.size; ++j) add(j, 0);
#pragma GCC unroll 6
    for (int o = 0; o < Outputs; ++o) {
#pragma GCC unroll 4
      for (int v = 0; v < kTileVecs; ++v) {
#pragma GCC unroll 4
        for (int chain = 1; chain < kChains; ++chain) sum[0][o][v] += sum[chain][o][v];
        put(sums, first + o, v, get(sums, first + o, v) + sum[0][o][v]);
      }
    }
  }

  const PairSum sum_;
  const Ptr<const Factor> factors_;
  const From values_;
  const Index width_;
  const int threads_;
};

}  // namespace pathnet::streamed
