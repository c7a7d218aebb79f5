// The products on lists of pairs.
#pragma once

#include "bands.h"

namespace pathnet::sparse {

constexpr Index kShortList = 64;    // two levels of sums keep a long list's rounding small
constexpr Index kMostLists = 4096;  // of a task, which bounds its scratch memory

// A (rows, columns) matrix, or with `transposed` one that is stored as (columns, rows).
template <class Pointer>
struct Matrix {
  Pointer data;
  Index rows, columns;
  bool transposed;
};

// A block of at most kColumns columns, with zeros up to that number.
inline void pack_slice(Matrix<In> source, Range rows, Range columns, Block to) {
  if (columns.size < kColumns) zero(to.data, rows.size * kColumns);
  if (source.transposed) {
    for (Index row = 0; row < rows.size; row += kListBlock)
      transpose(source.data + columns.begin * source.rows + rows.begin + row, source.rows,
                columns.size, std::min(kListBlock, rows.size - row), {to[row], kColumns});
    return;
  }
  for (Index row = 0; row < rows.size; ++row) {
    const In from = source.data + (rows.begin + row) * source.columns + columns.begin;
    for (Index c = 0; c < columns.size; c += kLanes) {
      if (c % kLine == 0) prefetch<2>(from + 8 * source.columns + c);
      store(to[row] + c, load(from + c, columns.size - c));
    }
  }
}

// Adds to each entry's total the dot product of its row with one list's weights.
class Dots {
 public:
  PATHNET_INLINE Dots(In weights, Ptr<Vec> scratch, Out totals)
      : scratch_(scratch), totals_(totals) {
    for (int v = 0; v < kVecs; ++v) weights_[v] = load(weights + v * kLanes);
  }

  PATHNET_INLINE void see(Index place, In row) const {
    Vec dot[2] = {weights_[0] * load(row), weights_[1] * load(row + kLanes)};
#pragma GCC unroll 8
    for (int v = 2; v < kVecs; ++v) dot[v % 2] += weights_[v] * load(row + v * kLanes);
    scratch_[place] = dot[0] + dot[1];
  }

  PATHNET_INLINE void finish(Range entries) const {
    for (Index i = 0; i < entries.size; i += kLanes) {
      const Out to = totals_ + entries.begin + i;
      store(to, load(to, entries.size - i) + sum_each(scratch_ + i), entries.size - i);
    }
  }

 private:
  Vec weights_[kVecs];
  Ptr<Vec> scratch_;  // kShortList
  Out totals_;
};

// What turns a list's sum into its result: scale * sum + offset. The offset may be null.
struct Affine {
  float scale = 1;
  In offset = {};
};

struct NoDots {
  void see(Index, In) const {}
  void finish(Range) const {}
};

// out[r] = affine(the sum over list r of value * source[index]), for some lists and one slice of
// the columns at a time. It copies that slice of the source into the cache, band by band.
class Gather {
 public:
  // `out` may be null.
  Gather(const Bands& bands, Matrix<In> source, Matrix<Out> out, Affine affine, Index least_parts,
         int threads)
      : parts(Blocks(bands.lists.count, kMostLists, kListBlock).at_least(least_parts)),
        bands_(bands),
        source_(source),
        out_(out),
        affine_(affine),
        packed_(bands.rows.largest() * kColumns, threads),
        sums_((carries() ? parts.largest() : kListBlock) * kColumns, threads) {}

  // dots_of(list) gives its Dots or NoDots.
  template <class DotsOf>
  void run(Range own, Range columns, int thread, DotsOf dots_of) const {
    const Block slice{packed_[thread], kColumns};
    Array<float, kColumns> start = {};
    if (affine_.offset) copy(affine_.offset + columns.begin, columns.size, start.get());
    for (Index band = 0; band < bands_.rows.count(); ++band) {
      const Range rows = bands_.rows[band];
      pack_slice(source_, rows, columns, slice);
      for (Index first = 0; first < own.size; first += kListBlock) {
        const Index count = std::min(kListBlock, own.size - first);
        const Block sums{sums_[thread] + (carries() ? first : 0) * kColumns, kColumns};
        for (Index r = 0; r < count; ++r) {
          const Index list = own.begin + first + r;
          bands_.fetch(band, list + 2);
          add(bands_.stretch(band, list), slice, rows.begin, band ? sums[r] : start.get(), sums[r],
              dots_of(list));
        }
        if (out_.data && band + 1 == bands_.rows.count())
          write(sums.data, {own.begin + first, count}, columns);
      }
    }
  }

  const Blocks parts;  // of the lists

 private:
  bool carries() const { return bands_.rows.count() > 1; }  // sums from one band to the next

  template <class AnyDots>
  PATHNET_INLINE void add(Range stretch, Block slice, Index first_row, In from, Out to,
                          const AnyDots& dots) const {
    const Ptr<Entry> entries = bands_.lists.entries;
    const float scale = affine_.scale;
    Index at = stretch.begin;
    do {
      Vec sum[kVecs] = {};
      const Range some{at, std::min(kShortList, stretch.end() - at)};
      for (; at < some.end(); ++at) {
        const Entry entry = entries[at];
        const In source = opaque(slice[entry.index - first_row]);
#pragma GCC unroll 8
        for (int v = 0; v < kVecs; ++v) sum[v] += entry.value * load(source + v * kLanes);
        dots.see(at - some.begin, source);
      }
      dots.finish(some);
#pragma GCC unroll 8
      for (int v = 0; v < kVecs; ++v)
        store(to + v * kLanes, load(from + v * kLanes) + scale * sum[v]);
      from = to;
    } while (at < stretch.end());
  }

  void write(In sums, Range lists, Range columns) const {
    if (!out_.transposed) {
      for (Index r = 0; r < lists.size; ++r)
        copy(sums + r * kColumns, columns.size,
             out_.data + (lists.begin + r) * out_.columns + columns.begin);
      return;
    }
    Array<float, kListBlock * kColumns> flipped;
    transpose(sums, kColumns, lists.size, columns.size, {flipped.get(), kListBlock});
    for (Index c = 0; c < columns.size; ++c)
      copy(flipped.get() + c * kListBlock, lists.size,
           out_.data + (columns.begin + c) * out_.rows + lists.begin);
  }

  const Bands& bands_;
  const Matrix<In> source_;
  const Matrix<Out> out_;
  const Affine affine_;
  PerThread<float> packed_, sums_;
};

inline void gather(const Bands& bands, Matrix<In> source, Matrix<Out> out, Affine affine,
                   int threads) {
  const Index slices = ceil_div(source.columns, kColumns);
  const Gather pass(bands, source, out, affine, ceil_div(2 * threads, slices), threads);
  run_tasks(slices * pass.parts.count(), threads, [&](Index task, int thread) {
    const Index first = task / pass.parts.count() * kColumns;
    pass.run(pass.parts[task % pass.parts.count()],
             {first, std::min(kColumns, source.columns - first)}, thread,
             [](Index) { return NoDots{}; });
  });
}

// The same, with a row of `out` for each index of the lists, and one of `source` for each list.
inline void gather_flipped(const Bands& bands, Matrix<In> source, Matrix<Out> out, Affine affine,
                           int threads) {
  const Flipped flipped(bands, out.rows, threads);
  gather(Bands(flipped.lists(), source.rows, threads), source, out, affine, threads);
}

// Two products read g[sample] for each active pair, so they share one pass: dA = s g^T H, unless
// `grad_weight` is null, and the hidden gradient scale * (s g[sample] . A[:, neuron] +
// extra[neuron]).
//
// A task owns some neurons, and adds up their dot products slice by slice.
inline void output_backward(const Bands& active, const Weights& layer, Matrix<In> grad_y, In extra,
                            float scale, Out grad_weight, Ptr<Entry> hidden, int threads) {
  const Index m = layer.m, k = layer.k;
  const Lists& lists = active.lists;
  const Gather pass(active, grad_y, {grad_weight, m, k, true}, {layer.output_scale},
                    round_up(ceil_div(m, kMostLists), threads), threads);
  const PerThread<float> weights(pass.parts.largest() * kColumns, threads);
  const Buffer<float> dots(lists.total());
  run_tasks(pass.parts.count(), threads, [&](Index part, int thread) {
    const Range neurons = pass.parts[part];
    const Index begin = lists.starts[neurons.begin], end = lists.starts[neurons.end()];
    if (end > begin) zero(dots.get() + begin, end - begin);
    const Block a{weights[thread], kColumns};
    Array<Vec, kShortList> scratch = {};
    for (Index first = 0; first < k; first += kColumns) {
      const Range columns{first, std::min(kColumns, k - first)};
      pack_slice({layer.output_weight, m, k, true}, neurons, columns, a);
      pass.run(neurons, columns, thread, [&](Index neuron) {
        return Dots(a[neuron - neurons.begin], scratch.get(), dots.get());
      });
    }
    for (Index neuron = neurons.begin; neuron < neurons.end(); ++neuron)
      for (Index at = lists.starts[neuron]; at < lists.starts[neuron + 1]; ++at)
        hidden[at] = {lists.entries[at].index,
                      scale * (layer.output_scale * dots[at] + (extra ? extra[neuron] : 0))};
  });
}

inline void sum_lists(const Lists& lists, Out sums) {
  for (Index list = 0; sums && list < lists.count; ++list) {
    double sum = 0;
    for (Index at = lists.starts[list]; at < lists.starts[list + 1]; ++at)
      sum += lists.entries[at].value;
    sums[list] = static_cast<float>(sum);
  }
}

}  // namespace pathnet::sparse
