// y = s relu(x W^T + c) A^T + output bias, and the path norm, in one pass over the weights.
//
// x is (n, d) and y is (n, k). A task owns a block of samples, which lie on the vector lanes,
// and a range of neurons. The activations exist only as one cache-sized block at a time.
// Where x is mostly zeros, the product skips them.
#pragma once

#include "operands.h"
#include "primitives/zero_skipping.h"

namespace pathnet {

constexpr Index kForwardNeurons = 16 * kTileRows;
constexpr Index kNeuronsPerPacking = 256;
constexpr double kSkippingPays = kLanes > 8 ? 0.7 : 0.9;  // AVX-512 favours the dense product

// `Saved` is a route's saved layout, which also finishes each block of pre-activations.
template <class Saved>
class Forward {
 public:
  explicit Forward(const Call& call)
      : layer_(call.layer),
        x_(call.x),
        n_(call.n),
        saved_(call),
        incoming_(call.incoming),
        threads_(threads_for(1.0 * round_up(n_, kWord) * layer_.m * (layer_.d + 8), call.threads)),
        samples_(sample_blocks(n_, call.tiles.samples, layer_.m, threads_)),
        neurons_(neuron_ranges(samples_.count(), layer_.m, threads_)),
        depths_(layer_.d, call.tiles.depth, kLine),
        packed_(packed_size(samples_.largest(), layer_.d), threads_),
        skipping_(skipping_products(
            skipping_time(density(x_, n_, layer_.d, call.density), neurons_.largest(),
                          std::min(n_, samples_.largest()), layer_.d) < kSkippingPays,
            threads_, samples_.largest(), layer_.d)),
        z_(kMostNeurons * samples_.largest(), threads_),
        y_(round_up(layer_.k, kTileRows) * samples_.largest(), threads_),
        held_(threads_),
        partial_y_(neurons_.count() * layer_.k * n_),
        partial_norm_(neurons_.count()) {}

  bool skips_zeros() const { return !skipping_.empty(); }

  // Returns the path norm, or 0 if it was not asked for.
  float run(Out y) {
    for (int thread = 0; thread < threads_; ++thread) held_[thread] = {};
    run_tasks(samples_.count() * neurons_.count(), threads_, [&](Index task, int thread) {
      run_task(task / neurons_.count(), task % neurons_.count(), thread);
    });
    run_tasks(samples_.count(), threads_for(8.0 * neurons_.count() * layer_.k * n_, threads_),
              [&](Index block, int) { add_partial_outputs(samples_[block], y); });
    double norm = 0;
    for (Index part = 0; part < neurons_.count(); ++part) norm += partial_norm_[part];
    return static_cast<float>(layer_.output_scale * norm);
  }

 private:
  static constexpr Index kMostNeurons =
      std::max(kForwardNeurons, round_up(kListColumns, kTileRows));
  static constexpr Index kTasksPerThread = 8;

  // Each thread that works on a block of samples packs it, so a narrow layer shares out only
  // its samples, evenly.
  static Blocks sample_blocks(Index n, Index most, Index m, int threads) {
    const Blocks blocks(n, most, kWord);
    return m < kNeuronsPerPacking * threads ? blocks.at_least(round_up(blocks.count(), threads))
                                            : blocks;
  }

  static Blocks neuron_ranges(Index sample_blocks, Index m, int threads) {
    const Index wanted = ceil_div(kTasksPerThread * threads, sample_blocks);
    const Index count =
        std::max(ceil_div(threads, sample_blocks), std::min(wanted, m / kNeuronsPerPacking));
    return Blocks(m, round_up(m, kTileRows), kTileRows).at_least(count);
  }

  // The blocks of samples that a thread has packed, and has listed the nonzeros of.
  struct alignas(64) Held {
    Index packed = -1, listed = -1;
  };

  void run_task(Index block, Index part, int thread) {
    const Range samples = samples_[block], range = neurons_[part];
    const Index stride = round_up(samples.size, kWord);
    const Block z{z_[thread], stride}, y{y_[thread], stride};
    zero(y.data, round_up(layer_.k, kTileRows) * stride);
    Array<float, kMostNeurons> norms;
    const Out row_norms = layer_.norm.order && block == 0 ? norms.get() : Out{};
    const Index step = skips_zeros() ? kListColumns : kForwardNeurons;
    double norm = 0;
    for (Index first = range.begin; first < range.end(); first += step) {
      const Range neurons{first, std::min(step, range.end() - first)};
      if (!skips_zeros() || !multiply_skipping(neurons, block, thread, z, row_norms))
        multiply_dense(neurons, samples, packed(block, thread), z, row_norms);
      if (row_norms) norm += total_mass(neurons, row_norms);
      saved_.finish_forward(layer_, neurons, samples, z, y);
    }
    for (Index j = 0; j < layer_.k; ++j)
      copy(y[j], samples.size, partial_y_.get() + (part * layer_.k + j) * n_ + samples.begin);
    if (block == 0) partial_norm_[part] = norm;
  }

  bool multiply_skipping(Range neurons, Index block, int thread, Block z, Out norms) {
    const Index d = layer_.d;
    SkippingProduct& product = skipping_[thread];
    if (std::exchange(held_[thread].listed, block) != block)
      product.set_samples(x_ + samples_[block].begin * d, samples_[block].size);
    if (!product.run(layer_.hidden_weight + neurons.begin * d, neurons.size, layer_.norm.order == 2,
                     z))
      return false;
    if (norms) copy(product.row_norms(), neurons.size, norms);
    return true;
  }

  In packed(Index block, int thread) {
    const Range samples = samples_[block];
    if (std::exchange(held_[thread].packed, block) != block)
      pack_transposed(x_ + samples.begin * layer_.d, on_lanes(samples), layer_.d, packed_[thread]);
    return packed_[thread];
  }

  // How many of the samples lie on the lanes. The rest would leave too many of them idle.
  Index on_lanes(Range samples) const {
    return samples.size - few_columns(samples.size, depths_.largest());
  }

  // z = W x^T for a block of neurons. Each strip of weights also gives its rows' norms while it is
  // in L1, and the next strip is fetched from memory meanwhile.
  void multiply_dense(Range neurons, Range samples, In packed, Block z, Out norms) {
    const Index d = layer_.d, count = on_lanes(samples), panels = ceil_div(count, kPanel);
    const Range rest{count, samples.size - count};
    Array<Vec, kMostNeurons> row_norms;
    if (norms) zero(row_norms.get(), neurons.size);
    for (Index chunk = 0; chunk < depths_.count(); ++chunk) {
      const Range depth = depths_[chunk];
      const Range next_depth = depths_[(chunk + 1) % depths_.count()];
      const Right right{packed + depth.begin * kPanel, kPanel, d * kPanel};
      for (Index r = 0; r < neurons.size; r += kTileRows) {
        const Index rows = std::min<Index>(kTileRows, neurons.size - r);
        const In strip = layer_.hidden_weight + (neurons.begin + r) * d + depth.begin;
        const bool last = r + kTileRows >= neurons.size;
        const Index next = !last              ? neurons.begin + r + kTileRows
                           : next_depth.begin ? neurons.begin
                                              : neurons.end();
        const Range next_columns = last ? next_depth : depth;
        Prefetcher later(layer_.hidden_weight + next * d + next_columns.begin, kTileRows,
                         next_columns.size, d);
        later.spread(panels + 1);
        const Block out{z[r], z.stride};
        for (Index panel = 0; panel < panels; ++panel) {
          later.advance();
          multiply_panel({strip, d, 1}, rows, right, panel * kPanel, count, depth.size, out,
                         chunk > 0);
        }
        later.advance();
        for (Index i = 0; chunk == 0 && i < kTileRows; ++i)
          for (Index c = count; rest.size && c < samples.size; c += kLanes)
            store(out[i] + c, Vec{});
        multiply_few(strip, rows, x_ + samples.begin * d + depth.begin, rest, d, depth.size, out);
        if (norms) add_row_norms(strip, rows, depth.size, row_norms.get() + r);
      }
    }
    for (Index r = 0; norms && r < neurons.size; ++r) norms[r] = sum_lanes(row_norms[r]);
  }

  void add_row_norms(In strip, Index rows, Index count, Ptr<Vec> row_norms) const {
    for (Index r = 0; r < rows; ++r) {
      const In row = strip + r * layer_.d;
      Vec even{}, odd{};
      Index c = 0;
      for (; c + 2 * kLanes <= count; c += 2 * kLanes) {
        even += terms(layer_.norm, load(row + c));
        odd += terms(layer_.norm, load(row + c + kLanes));
      }
      for (; c < count; c += kLanes) even += terms(layer_.norm, load(row + c, count - c));
      row_norms[r] += even + odd;
    }
  }

  double total_mass(Range neurons, In row_norms) const {
    double total = 0;
    Array<float, kMostNeurons> outgoing;
    outgoing_norms(layer_, neurons.begin, neurons.size, outgoing.get());
    for (Index r = 0; r < neurons.size; ++r) {
      const Index neuron = neurons.begin + r;
      const float in = layer_.norm.size(row_norms[r] + layer_.norm.term(layer_.bias(neuron)));
      if (incoming_) incoming_[neuron] = in;
      total += double{in} * outgoing[r];
    }
    return total;
  }

  void add_partial_outputs(Range samples, Out y) const {
    for (Index j = 0; j < layer_.k; ++j) {
      const double bias = layer_.output_bias ? layer_.output_bias[j] : 0;
      for (Index i = samples.begin; i < samples.end(); ++i) {
        double sum = 0;
        for (Index part = 0; part < neurons_.count(); ++part)
          sum += partial_y_[(part * layer_.k + j) * n_ + i];
        y[i * layer_.k + j] = static_cast<float>(layer_.output_scale * sum + bias);
      }
    }
  }

  const Weights layer_;
  const In x_;
  const Index n_;
  const Saved saved_;
  const Out incoming_;
  const int threads_;
  const Blocks samples_, neurons_, depths_;
  PerThread<float> packed_;
  std::vector<SkippingProduct> skipping_;
  PerThread<float> z_, y_;  // (neurons, samples) and (k, samples)
  Buffer<Held> held_;
  Buffer<float> partial_y_;  // (neuron ranges, k, n)
  Buffer<double> partial_norm_;
};

}  // namespace pathnet
