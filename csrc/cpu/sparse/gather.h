// The matmuls on lists of pairs.
#pragma once

#include "bands.h"

namespace pathnet::sparse {

constexpr Index kShortList = 64;    // two levels of sums keep a long list's rounding small
constexpr Index kMostLists = 4096;  // of a task, which bounds its scratch memory

// A matrix, which `block` holds as it is or as its transpose.
template <class T>
struct Operand {
  View<T> block;
  bool transposed;

  Index rows() const { return transposed ? block.columns : block.rows; }
  Index columns() const { return transposed ? block.rows : block.columns; }
};

using Source = Operand<const float>;
using Result = Operand<float>;

// Copies a block of at most kColumns columns to `room`, with zeros up to that number.
inline Block pack_slice(Source source, Range rows, Range columns, Out room) {
  const Block to = padded(room, rows.size, kColumns);
  if (columns.size < kColumns) zero(room, rows.size * kColumns);
  if (source.transposed) {
    for (Index row = 0; row < rows.size; row += kListBlock) {
      const Range own = at_most(kListBlock, row, rows.size);
      transpose(source.block.part(columns, own.shifted(rows.begin)), to.rows_in(own));
    }
    return to;
  }
  const ConstBlock from = source.block.part(rows, columns);
  for (Index row = 0; row < rows.size; ++row) {
    for (Index c = 0; c < columns.size; c += kLanes) {
      if (c % kLine == 0) prefetch<2>(from[row + 8] + c);
      store(to[row] + c, load(from[row] + c, columns.size - c));
    }
  }
  return to;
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
  Gather(const Bands& bands, Source source, Result out, Affine affine, Index least_parts,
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
    Array<float, kColumns> start = {};
    if (affine_.offset) copy(affine_.offset + columns.begin, columns.size, start.get());
    for (Index band = 0; band < bands_.rows.count(); ++band) {
      const Range rows = bands_.rows[band];
      const Block slice = pack_slice(source_, rows, columns, packed_[thread]);
      for (Index first = 0; first < own.size; first += kListBlock) {
        const Index count = std::min(kListBlock, own.size - first);
        const Block sums =
            padded(sums_[thread] + (carries() ? first : 0) * kColumns, count, kColumns);
        for (Index r = 0; r < count; ++r) {
          const Index list = own.begin + first + r;
          bands_.fetch(band, list + 2);
          add(bands_.segment(band, list), slice, rows.begin, band ? sums[r] : start.get(), sums[r],
              dots_of(list));
        }
        if (out_.block.data && band + 1 == bands_.rows.count())
          write(sums, {own.begin + first, count}, columns);
      }
    }
  }

  const Blocks parts;  // of the lists

 private:
  bool carries() const { return bands_.rows.count() > 1; }  // sums from one band to the next

  template <class AnyDots>
  PATHNET_INLINE void add(Range segment, Block slice, Index first_row, In from, Out to,
                          const AnyDots& dots) const {
    const Ptr<Entry> entries = bands_.lists.entries;
    const float scale = affine_.scale;
    slice.stride = kColumns;  // it always is, and a constant saves a multiplication for each entry
    Index at = segment.begin;
    do {
      Vec sum[kVecs] = {};
      const Range some{at, std::min(kShortList, segment.end() - at)};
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
    } while (at < segment.end());
  }

  void write(ConstBlock sums, Range lists, Range columns) const {
    if (!out_.transposed) return copy_rows(sums, out_.block.part(lists, columns));
    Array<float, kListBlock * kColumns> room;
    const Block flipped = padded(room.get(), columns.size, lists.size, kListBlock);
    transpose(sums.columns_in({0, columns.size}), flipped);
    copy_rows(flipped, out_.block.part(columns, lists));
  }

  static void copy_rows(ConstBlock from, Block to) {
    for (Index r = 0; r < to.rows; ++r) copy(from[r], to.columns, to[r]);
  }

  const Bands& bands_;
  const Source source_;
  const Result out_;
  const Affine affine_;
  PerThread<float> packed_, sums_;
};

inline void gather(const Bands& bands, Source source, Result out, Affine affine, int threads) {
  const Index slices = ceil_div(source.columns(), kColumns);
  const Gather pass(bands, source, out, affine, ceil_div(2 * threads, slices), threads);
  run_tasks(slices * pass.parts.count(), threads, [&](Index task, int thread) {
    const Index first = task / pass.parts.count() * kColumns;
    pass.run(pass.parts[task % pass.parts.count()],
             {first, std::min(kColumns, source.columns() - first)}, thread,
             [](Index) { return NoDots{}; });
  });
}

// The same, with a row of `out` for each index of the lists, and one of `source` for each list.
inline void gather_flipped(const Bands& bands, Source source, Result out, Affine affine,
                           int threads) {
  const Flipped flipped(bands, out.rows(), threads);
  gather(Bands(flipped.lists(), source.rows(), threads), source, out, affine, threads);
}

// Two matmuls read g[sample] for each active pair, so they share one pass: dA = g^T H, unless
// `grad_weight` is null, and the hidden gradient scale * (g[sample] . A[:, neuron] +
// extra[neuron]).
//
// A task owns some neurons, and adds up their dot products slice by slice.
inline void output_backward(const Bands& active, const Weights& layer, ConstBlock grad_y, In extra,
                            float scale, Result grad_weight, Ptr<Entry> hidden, int threads) {
  const Index m = layer.m, k = layer.k;
  const Lists& lists = active.lists;
  const Gather pass(active, {grad_y, false}, grad_weight, {},
                    round_up(ceil_div(m, kMostLists), threads), threads);
  const PerThread<float> weights(pass.parts.largest() * kColumns, threads);
  const Buffer<float> dots(lists.total());
  run_tasks(pass.parts.count(), threads, [&](Index part, int thread) {
    const Range neurons = pass.parts[part];
    const Index begin = lists.starts[neurons.begin], end = lists.starts[neurons.end()];
    if (end > begin) zero(dots.get() + begin, end - begin);
    Array<Vec, kShortList> scratch = {};
    for (Index first = 0; first < k; first += kColumns) {
      const Range columns{first, std::min(kColumns, k - first)};
      const Block a = pack_slice({layer.output_matrix(), true}, neurons, columns, weights[thread]);
      pass.run(neurons, columns, thread, [&](Index neuron) {
        return Dots(a[neuron - neurons.begin], scratch.get(), dots.get());
      });
    }
    for (Index neuron = neurons.begin; neuron < neurons.end(); ++neuron)
      for (Index at = lists.starts[neuron]; at < lists.starts[neuron + 1]; ++at)
        hidden[at] = {lists.entries[at].index, scale * (dots[at] + (extra ? extra[neuron] : 0))};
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
