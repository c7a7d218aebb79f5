// z = W x^T, one cache-sized block of (neurons, samples) at a time, for every route's forward.
//
// A task owns a block of samples, which lie on the vector lanes, and a range of neurons. Where x is
// mostly zeros, the matmul skips them.
#pragma once

#include <vector>

#include "operands.h"
#include "primitives/zero_skipping.h"

namespace pathnet {

constexpr Index kForwardNeurons = 16 * kTileRows;
constexpr Index kMostForwardNeurons = std::max<Index>(kForwardNeurons, kListColumns);
constexpr Index kNeuronsPerPacking = 256;
constexpr double kSkippingPays = kLanes > 8 ? 0.7 : 0.9;  // AVX-512 favours the dense matmul

class Preactivations {
 public:
  explicit Preactivations(const Call& call)
      : threads(threads_for(1.0 * round_up(call.n, kWord) * call.layer.m * (call.layer.d + 8),
                            call.threads)),
        sample_blocks(cut_samples(call.n, call.blocks.samples, call.layer.m, threads)),
        neuron_ranges(cut_neurons(sample_blocks.count(), call.layer.m, threads)),
        weights_(call.layer.hidden_matrix()),
        x_(call.x),
        norm_(call.layer.norm),
        depths_(x_.columns, call.blocks.depth, kLine),
        packed_(round_up(sample_blocks.largest(), kPanel) * x_.columns, threads),
        z_(kMostForwardNeurons * sample_blocks.largest(), threads),
        held_(threads) {
    const Index samples = std::min(call.n, sample_blocks.largest()), d = x_.columns;
    if (skipping_time(density(x_, call.density), neuron_ranges.largest(), samples, d) <
        kSkippingPays)
      for (int thread = 0; thread < threads; ++thread) skipping_.emplace_back(samples, d);
  }

  bool skips_zeros() const { return !skipping_.empty(); }

  // Calls body(samples, index of the neurons' range, thread) for each task. x may have changed.
  template <class Body>
  void run(Body body) const {
    for (int thread = 0; thread < threads; ++thread) held_[thread] = {};
    const Index ranges = neuron_ranges.count();
    run_tasks(sample_blocks.count() * ranges, threads, [&](Index task, int thread) {
      body(sample_blocks[task / ranges], task % ranges, thread);
    });
  }

  // Calls body(neurons) for each block of a task's neurons.
  template <class Body>
  void for_each_block(Index range, Body body) const {
    const Range all = neuron_ranges[range];
    const Index most = skips_zeros() ? kListColumns : kForwardNeurons;
    for (Index first = all.begin; first < all.end(); first += most)
      body(at_most(most, first, all.end()));
  }

  // Returns a block of z, which stands until this thread's next call.
  ConstBlock stored(Range neurons, Range samples, int thread) {
    const Block z = padded(z_[thread], neurons.size, samples.size);
    if (!multiply_skipping(neurons, samples, thread, z, Out{}))
      for (Index chunk = 0; chunk < depths_.count(); ++chunk)
        multiply_chunk(chunk, neurons, samples, thread, z, {}, StoreTiles{z});
    return z;
  }

  // Hands a block of z to `epilogue`: by finish(tile, rows, columns) while it is in registers, and
  // by finish_stored(z, rows, columns) where it had to be stored. `row_norms`, unless it is null,
  // gets the sum of each neuron's terms of the norm.
  template <class Epilogue>
  void finish(Range neurons, Range samples, int thread, Out row_norms, const Epilogue& epilogue) {
    const Block z = padded(z_[thread], neurons.size, samples.size);
    if (multiply_skipping(neurons, samples, thread, z, row_norms))
      return epilogue.finish_stored(z, {0, neurons.size}, {0, samples.size});
    Array<Vec, kMostForwardNeurons> lanes;
    const Ptr<Vec> norm_lanes = row_norms ? lanes.get() : Ptr<Vec>{};
    if (row_norms) zero(norm_lanes, round_up(neurons.size, kLanes));
    const Index last = depths_.count() - 1;
    for (Index chunk = 0; chunk < last; ++chunk)
      multiply_chunk(chunk, neurons, samples, thread, z, norm_lanes, StoreTiles{z});
    multiply_chunk(last, neurons, samples, thread, z, norm_lanes, epilogue);
    const Index whole = neurons.size / kTileRows * kTileRows;
    if (const Range rest = dotted(samples); rest.size) epilogue.finish_stored(z, {0, whole}, rest);
    if (whole < neurons.size)
      epilogue.finish_stored(z, {whole, neurons.size - whole}, {0, samples.size});
    for (Index r = 0; row_norms && r < neurons.size; r += kLanes)
      store(row_norms + r, sum_each(norm_lanes + r));
  }

  const int threads;
  const Blocks sample_blocks, neuron_ranges;

 private:
  static constexpr Index kTasksPerThread = 24;  // the other threads idle during the last one
  static constexpr Index kGroupWeights = 4096;  // half of L1

  // The first samples of the blocks that a thread has packed, and has listed the nonzeros of.
  struct alignas(64) Held {
    Index packed = -1, listed = -1;
  };

  struct StoreTiles {
    Block z;

    template <int Vecs>
    PATHNET_INLINE void finish(Tile<Vecs> tile, Range rows, Range columns) const {
      store(z.part(rows, columns), tile);
    }
  };

  // Each thread that works on a block of samples packs it, so a narrow layer divides only its
  // samples among the threads, evenly.
  static Blocks cut_samples(Index n, Index most, Index m, int threads) {
    const Blocks blocks(n, most, kWord);
    return m < kNeuronsPerPacking * threads ? blocks.at_least(round_up(blocks.count(), threads))
                                            : blocks;
  }

  static Blocks cut_neurons(Index sample_blocks, Index m, int threads) {
    const Index for_balance = ceil_div(kTasksPerThread * threads, sample_blocks);
    const Index count =
        std::max(ceil_div(threads, sample_blocks), std::min(for_balance, m / kNeuronsPerPacking));
    return Blocks(m, round_up(m, kTileRows), kTileRows).at_least(count);
  }

  // Returns false, with nothing written, where the dense matmul must serve.
  bool multiply_skipping(Range neurons, Range samples, int thread, Block z, Out row_norms) {
    if (!skips_zeros()) return false;
    SkippingMatmul& skipping = skipping_[thread];
    if (std::exchange(held_[thread].listed, samples.begin) != samples.begin)
      skipping.set_samples(x_.rows_in(samples));
    if (!skipping.run(weights_.rows_in(neurons), norm_.order == 2, z)) return false;
    if (row_norms) copy(skipping.row_norms(), neurons.size, row_norms);
    return true;
  }

  // The last columns of a block of z, which would leave too many of a tile's lanes idle.
  Range dotted(Range samples) const {
    const Index count = dot_product_columns(samples.size, depths_.largest());
    return {samples.size - count, count};
  }

  // The transpose of the other samples, as one (d, kPanel) panel after another.
  Out packed(Range samples, int thread) const {
    const Index count = dotted(samples).begin;
    if (std::exchange(held_[thread].packed, samples.begin) != samples.begin) {
      for (Index c = 0; c < count; c += kPanel) {
        const Range columns = at_most(kPanel, c, count);
        transpose(x_.rows_in(columns.shifted(samples.begin)), panel(packed_[thread], columns));
      }
    }
    return packed_[thread];
  }

  PATHNET_INLINE Block panel(Out packed, Range columns) const {
    return padded(packed + columns.begin * x_.columns, x_.columns, columns.size, kPanel);
  }

  // Adds one chunk of the inputs to the earlier ones in z. It hands the tiles of whole strips to
  // `epilogue`, and stores the rest. A group of strips stays in L1 while it meets every panel and
  // gives its rows' norms, and the next group is fetched meanwhile.
  template <class Epilogue>
  void multiply_chunk(Index chunk, Range neurons, Range samples, int thread, Block z,
                      Ptr<Vec> norm_lanes, const Epilogue& epilogue) const {
    const Range depth = depths_[chunk], next_depth = depths_[(chunk + 1) % depths_.count()];
    const Range rest = dotted(samples);
    const Out panels = packed(samples, thread);
    const ConstBlock weights = weights_.part(neurons, depth);
    const In next_chunk =
        weights_[next_depth.begin ? neurons.begin : neurons.end()] + next_depth.begin;
    const Index group = std::clamp<Index>(kGroupWeights / depth.size / kTileRows * kTileRows,
                                          kTileRows, kForwardNeurons);
    if (chunk == 0 && rest.size) zero(z.columns_in(rest));
    for (Index r = 0; r < neurons.size; r += group) {
      const Range rows = at_most(group, r, neurons.size);
      const Range whole{r, rows.size / kTileRows * kTileRows};
      const Range partial{whole.end(), rows.size - whole.size};
      const bool is_last = rows.end() == neurons.size;
      const In next = is_last ? next_chunk : weights[rows.end()];
      // Each tile fetches one row of the next group. The rest come in bursts, which stall.
      const Index strips = whole.size / kTileRows;
      const Index by_tiles = std::min(whole.size, strips * ceil_div(rest.begin, kPanel));
      Prefetcher later(next + by_tiles * weights.stride, group - by_tiles,
                       is_last ? next_depth.size : depth.size, weights.stride);
      later.spread(ceil_div(rest.begin, kPanel) + 1);
      for (Index c = 0; c < rest.begin; c += kPanel) {
        const Range columns = at_most(kPanel, c, rest.begin);
        const ConstBlock right = panel(panels, columns).rows_in(depth);
        const In ahead =
            next + std::min<Index>(c / kPanel, kTileRows - 1) * strips * weights.stride;
        later.advance();
        with_vectors<kTileVecs>(columns.size, [&](auto vecs) {
          multiply_strips<vecs>(weights, whole, right, columns, chunk > 0 ? z : Block{}, ahead,
                                epilogue);
        });
        if (partial.size)
          matmul(Left::plain(weights.rows_in(partial)), right, z.part(partial, columns), chunk > 0);
      }
      later.advance();
      if (rest.size)
        add_dot_products(weights.rows_in(rows), x_.part(rest.shifted(samples.begin), depth),
                         z.part(rows, rest));
      if (norm_lanes) add_row_norms(weights.rows_in(rows), norm_lanes + r);
    }
  }

  // The forward's inner loop. `rows` are whole strips, and `before` is added unless it is empty.
  // Each strip fetches one row of weights, from `ahead` on.
  template <int Vecs, class Epilogue>
  static PATHNET_NOINLINE void multiply_strips(const ConstBlock& weights, Range rows,
                                               const ConstBlock& panel, Range columns,
                                               const ConstBlock& before, In ahead,
                                               const Epilogue& given) {
    // Copies, which no store below can alias.
    const Epilogue epilogue = given;
    const Left left = Left::plain(weights);
    ConstBlock right = panel;
    right.stride = kPanel;  // it always is, and a constant frees a register
    const bool accumulate = before.rows > 0;
    for (Index r = rows.begin; r < rows.end(); r += kTileRows) {
      const Range own{r, kTileRows};
      if (accumulate) prefetch_tile<Vecs>(before.part(own, columns));
      const In row = opaque(ahead);
      ahead = ahead + left.row_stride;
      Tile<Vecs> tile = multiply_tile<Vecs>(left.strip(own), right,
                                            [&](Index t) PATHNET_INLINED { prefetch<2>(row + t); });
      if (accumulate) add_to(tile, before.part(own, columns));
      epilogue.finish(tile, own, columns);
    }
  }

  void add_row_norms(ConstBlock weights, Ptr<Vec> norm_lanes) const {
    const Norm norm = norm_;
    const Index count = weights.columns;
    for (Index r = 0; r < weights.rows; ++r) {
      const In row = weights[r];
      Vec even{}, odd{};
      Index c = 0;
      for (; c + 2 * kLanes <= count; c += 2 * kLanes) {
        even += terms(norm, load(row + c));
        odd += terms(norm, load(row + c + kLanes));
      }
      for (; c < count; c += kLanes) even += terms(norm, load(row + c, count - c));
      norm_lanes[r] += even + odd;
    }
  }

  const ConstBlock weights_, x_;
  const Norm norm_;
  const Blocks depths_;
  PerThread<float> packed_, z_;
  Buffer<Held> held_;
  std::vector<SkippingMatmul> skipping_;  // for each thread, or none
};

}  // namespace pathnet
