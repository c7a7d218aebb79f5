// The two products on lists of pairs.
#pragma once

#include "pairs.h"

namespace pathnet::sparse {

constexpr int kVecs = kLanes == 16 ? 4 : 8;
constexpr Index kColumns = kVecs * kLanes;  // of a slice
constexpr Index kListBlock = 128;           // lists that are finished together
constexpr Index kShortList = 64;            // two levels of sums keep a long list's rounding small

// A (rows, columns) matrix, or with `transposed` one that is stored as (columns, rows).
template <class Pointer>
struct Matrix {
  Pointer data;
  Index rows, columns;
  bool transposed;
};

// out[r] = offset + the sum over list r of value * source[index].
//
// A task owns a slice of the columns, and copies that slice of the source into the cache.
inline void gather(const Lists& lists, Matrix<In> source, Matrix<Out> out, In offset, int threads) {
  const Index slices = ceil_div(source.columns, kColumns),
              padded = round_up(lists.count, kListBlock);
  const Blocks parts = Blocks(lists.count, padded, kListBlock).at_least(ceil_div(threads, slices));
  const PerThread<float> packed(source.rows * kColumns, threads);
  run_tasks(slices * parts.count(), threads, [&](Index task, int thread) {
    const Index first = task / parts.count() * kColumns,
                width = std::min(kColumns, source.columns - first);
    const Block slice{packed[thread], kColumns};
    if (width < kColumns) zero(slice.data, source.rows * kColumns);
    if (source.transposed) {
      for (Index row = 0; row < source.rows; row += kListBlock)
        transpose(source.data + first * source.rows + row, source.rows, width,
                  std::min(kListBlock, source.rows - row), {slice[row], kColumns});
    } else {
      for (Index row = 0; row < source.rows; ++row)
        copy(source.data + row * source.columns + first, width, slice[row]);
    }
    Array<float, kColumns> start = {};
    if (offset) copy(offset + first, width, start.get());

    const Range own = parts[task % parts.count()];
    Array<float, kListBlock * kColumns> sums, flipped;
    for (Index block = own.begin; block < own.end(); block += kListBlock) {
      const Index count = std::min(kListBlock, own.end() - block);
      for (Index r = 0; r < count; ++r) {
        const Out total = sums.get() + r * kColumns;
        copy(start.get(), kColumns, total);
        const Index end = lists.starts[block + r + 1];
        for (Index at = lists.starts[block + r]; at < end;) {
          Vec sum[kVecs] = {};
          for (const Index stop = std::min(end, at + kShortList); at < stop; ++at) {
            const Entry entry = lists.entries[at];
#pragma GCC unroll 8
            for (int v = 0; v < kVecs; ++v)
              sum[v] += entry.value * load(slice[entry.index] + v * kLanes);
          }
#pragma GCC unroll 8
          for (int v = 0; v < kVecs; ++v)
            store(total + v * kLanes, load(total + v * kLanes) + sum[v]);
        }
        if (!out.transposed) copy(total, width, out.data + (block + r) * out.columns + first);
      }
      if (!out.transposed) continue;
      transpose(sums.get(), kColumns, count, width, {flipped.get(), kListBlock});
      for (Index c = 0; c < width; ++c)
        copy(flipped.get() + c * kListBlock, count, out.data + (first + c) * out.rows + block);
    }
  });
}

PATHNET_INLINE float dot(In left, In right, Index size) {
  Vec sum[4] = {};
  Index c = 0;
  for (; c + 4 * kLanes <= size; c += 4 * kLanes)
    for (int v = 0; v < 4; ++v)
      sum[v] += load(left + c + v * kLanes) * load(right + c + v * kLanes);
  for (; c < size; c += kLanes) sum[0] += load(left + c) * load(right + c, size - c);
  return sum_lanes((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

// For each pair, the hidden gradient scale * (g[sample] . A[:, neuron] + extra[neuron]).
//
// A task owns a block of neurons, and goes over the samples by blocks that stay in the cache.
inline void hidden_gradient(const Lists& active, const Weights& layer, In grad_y, Index n, In extra,
                            float scale, Ptr<Entry> out, int threads) {
  const Index k = layer.k, pitch = round_up(k, kLine);
  const Blocks blocks = Blocks(layer.m, kListBlock, 1).at_least(threads);
  const PerThread<float> columns(blocks.largest() * pitch, threads);
  run_tasks(blocks.count(), threads, [&](Index block, int thread) {
    const Range neurons = blocks[block];
    const Block a{columns[thread], pitch};
    transpose(layer.output_weight + neurons.begin, layer.m, k, neurons.size, a);
    Array<Index, kListBlock> next;
    for (Index r = 0; r < neurons.size; ++r) next[r] = active.starts[neurons.begin + r];
    for (Index end = kListBlock; end < n + kListBlock; end += kListBlock) {
      for (Index r = 0; r < neurons.size; ++r) {
        const Index neuron = neurons.begin + r, last = active.starts[neuron + 1];
        for (Index& at = next[r]; at < last && active.entries[at].index < end; ++at) {
          const std::int32_t sample = active.entries[at].index;
          out[at] = {sample,
                     scale * (dot(a[r], grad_y + sample * k, k) + (extra ? extra[neuron] : 0))};
        }
      }
    }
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
