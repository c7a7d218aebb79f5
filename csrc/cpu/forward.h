// y = relu(x W^T + c) A^T + output bias, and the path norm, in one pass over the weights.
//
// x is (n, d) and y is (n, k). A task owns a block of samples, which lie on the vector lanes,
// and a range of neurons. The activations exist only as one cache-sized block at a time.
// Where x is mostly zeros, the product skips them.
#pragma once

#include "saved.h"
#include "sparse_product.h"

namespace pathnet {

class Forward {
 public:
  Forward(const Layer& layer, const float* x, Index n, void* saved, bool with_norm, int threads)
      : layer_(layer),
        x_(x),
        n_(n),
        saved_{saved, layer.m},
        with_norm_(with_norm),
        threads_(threads_for(1.0 * round_up(n, kWord) * layer.m * (layer.d + 8), threads)),
        samples_(sample_blocks(n, layer.m, threads_)),
        neurons_(neuron_ranges(samples_.count(), layer.m, threads_)),
        packed_size_(round_up(samples_.largest(), kPanel) * layer.d),
        packed_(packed_size_ * threads_),
        sparse_(sparse_products(skipping_zeros_pays(density(x, n, layer.d), neurons_.largest(),
                                                    std::min(n, samples_.largest()), layer.d),
                                threads_, samples_.largest(), layer.d)),
        work_(threads_),
        partial_y_(neurons_.count() * layer.k * n),
        partial_norm_(neurons_.count()) {}

  // Returns the path norm, or 0 if it was not asked for.
  float run(float* y) {
    for (int thread = 0; thread < threads_; ++thread)
      work_[thread].packed_block = work_[thread].listed_block = -1;
    run_tasks(samples_.count() * neurons_.count(), threads_, [&](Index task, int thread) {
      run_task(task / neurons_.count(), task % neurons_.count(), thread);
    });
    run_tasks(samples_.count(), threads_for(8.0 * neurons_.count() * layer_.k * n_, threads_),
              [&](Index block, int) { add_partial_outputs(samples_[block], y); });
    double norm = 0;
    for (Index part = 0; part < neurons_.count(); ++part) norm += partial_norm_[part];
    return static_cast<float>(norm);
  }

 private:
  static constexpr Index kSamples = 192;
  static constexpr Index kNeurons = 16 * kTileRows;
  static constexpr Index kMostNeurons = std::max(kNeurons, round_up(kSparseRows, kTileRows));
  static constexpr Index kDepth = 256;  // kDepth x kSamples inputs stay in L2
  static constexpr Index kTasksPerThread = 8;
  static constexpr Index kNeuronsPerPacking = 256;

  // Each thread that works on a block of samples packs it, so a narrow layer shares out only
  // its samples, evenly.
  static Blocks sample_blocks(Index n, Index m, int threads) {
    const Blocks blocks(n, kSamples, kWord);
    return m < kNeuronsPerPacking * threads ? blocks.at_least(round_up(blocks.count(), threads))
                                            : blocks;
  }

  static Blocks neuron_ranges(Index sample_blocks, Index m, int threads) {
    const Index wanted = ceil_div(kTasksPerThread * threads, sample_blocks);
    const Index count =
        std::max(ceil_div(threads, sample_blocks), std::min(wanted, m / kNeuronsPerPacking));
    return Blocks(m, round_up(m, kTileRows), kTileRows).at_least(count);
  }

  struct alignas(64) Workspace {
    float z[kMostNeurons * kSamples];
    float y[round_up(kMostOutputs, kTileRows) * kSamples];
    float row_norms[kMostNeurons];
    Index packed_block, listed_block;
  };

  void run_task(Index block, Index part, int thread) {
    const Range samples = samples_[block], range = neurons_[part];
    Workspace& work = work_[thread];
    const Index stride = round_up(samples.size, kWord);
    const Block z{work.z, stride}, y{work.y, stride};
    std::fill_n(work.y, round_up(layer_.k, kTileRows) * stride, 0.0f);
    float* row_norms = with_norm_ && block == 0 ? work.row_norms : nullptr;
    const Index step = sparse_.empty() ? kNeurons : kSparseRows;
    double norm = 0;
    for (Index first = range.begin; first < range.end(); first += step) {
      const Range neurons{first, std::min(step, range.end() - first)};
      if (sparse_.empty() || !multiply_sparse(neurons, block, thread, z, row_norms))
        multiply_dense(neurons, packed(block, thread), samples.size, z, row_norms);
      if (row_norms) norm += total_mass(neurons, row_norms);
      if (layer_.k == 1)
        finish_one_output(neurons, samples, z, y[0]);
      else
        finish_outputs(neurons, samples, z, y);
    }
    for (Index j = 0; j < layer_.k; ++j)
      std::copy_n(y[j], samples.size, &partial_y_[(part * layer_.k + j) * n_ + samples.begin]);
    if (block == 0) partial_norm_[part] = norm;
  }

  bool multiply_sparse(Range neurons, Index block, int thread, Block z, float* norms) {
    const Index d = layer_.d, after = std::min<Index>(kSparseRows, layer_.m - neurons.end());
    SparseProduct& product = sparse_[thread];
    if (std::exchange(work_[thread].listed_block, block) != block) {
      const float* x = x_ + samples_[block].begin * d;
      product.set_right(samples_[block].size, d, [=](Index t, Index i) { return x[i * d + t]; });
    }
    if (!product.run(layer_.hidden_weight + neurons.begin * d, d, neurons.size, after, z, false))
      return false;
    if (norms) std::copy_n(product.row_norms(), neurons.size, norms);
    return true;
  }

  const float* packed(Index block, int thread) {
    float* to = &packed_[thread * packed_size_];
    if (std::exchange(work_[thread].packed_block, block) != block)
      pack_transposed(x_ + samples_[block].begin * layer_.d, samples_[block].size, layer_.d, to);
    return to;
  }

  // z = W x^T for a block of neurons. Each strip of weights also gives its l1 norms while it is
  // in L1, and the next strip is fetched from memory meanwhile.
  void multiply_dense(Range neurons, const float* packed, Index count, Block z, float* norms) {
    const Index d = layer_.d, panels = ceil_div(count, kPanel);
    const Blocks depths(d, kDepth, kLine);
    Vec row_norms[kMostNeurons];
    if (norms) std::fill_n(row_norms, neurons.size, Vec{});
    for (Index chunk = 0; chunk < depths.count(); ++chunk) {
      const Range depth = depths[chunk];
      const Range next_depth = depths[(chunk + 1) % depths.count()];
      const Right right{packed + depth.begin * kPanel, kPanel, d * kPanel};
      for (Index r = 0; r < neurons.size; r += kTileRows) {
        const Index rows = std::min<Index>(kTileRows, neurons.size - r);
        const float* strip = layer_.hidden_weight + (neurons.begin + r) * d + depth.begin;
        const bool last = r + kTileRows >= neurons.size;
        const Index next = !last              ? neurons.begin + r + kTileRows
                           : next_depth.begin ? neurons.begin
                                              : neurons.end();
        Index fetched = 0;
        for (Index panel = 0; panel < panels; ++panel) {
          for (; fetched * panels < (panel + 1) * kTileRows; ++fetched)
            prefetch_row(next + fetched, last ? next_depth : depth);
          multiply_panel({strip, d, 1}, rows, right, panel * kPanel, count, depth.size,
                         {z[r], z.stride}, chunk > 0);
        }
        if (norms) add_row_norms(strip, rows, depth.size, row_norms + r);
      }
    }
    for (Index r = 0; norms && r < neurons.size; ++r) norms[r] = sum_lanes(row_norms[r]);
  }

  PATHNET_INLINE void prefetch_row(Index neuron, Range columns) const {
    if (neuron >= layer_.m) return;
    const float* row = layer_.hidden_weight + neuron * layer_.d;
    for (Index c = columns.begin; c < columns.end(); c += kLine) __builtin_prefetch(row + c, 0, 2);
  }

  void add_row_norms(const float* strip, Index rows, Index count, Vec* row_norms) const {
    for (Index r = 0; r < rows; ++r) {
      const float* row = strip + r * layer_.d;
      Vec even{}, odd{};
      Index c = 0;
      for (; c + 2 * kLanes <= count; c += 2 * kLanes) {
        even += magnitude(load(row + c));
        odd += magnitude(load(row + c + kLanes));
      }
      for (; c < count; c += kLanes) even += magnitude(load(row + c, count - c));
      row_norms[r] += even + odd;
    }
  }

  float bias(Index neuron) const { return layer_.hidden_bias ? layer_.hidden_bias[neuron] : 0; }

  double total_mass(Range neurons, const float* row_norms) const {
    double total = 0;
    for (Index r = 0; r < neurons.size; ++r) {
      const Index neuron = neurons.begin + r;
      double outgoing = 0;
      for (Index j = 0; j < layer_.k; ++j)
        outgoing += std::abs(layer_.output_weight[j * layer_.m + neuron]);
      total += outgoing * (row_norms[r] + std::abs(bias(neuron)));
    }
    return total;
  }

  void finish_one_output(Range neurons, Range samples, Block z, float* y) const {
    constexpr int kVecs = kWord / kLanes;
    for (Index i = 0; i < samples.size; i += kWord) {
      const Index vecs = ceil_div(samples.size - i, kLanes);
      std::uint16_t* mask = saved_.data ? saved_.mask(samples.begin + i, neurons.begin) : nullptr;
      Vec sum[kVecs] = {};
      for (Index r = 0; r < neurons.size; ++r) {
        const Vec c = splat(bias(neurons.begin + r));
        const Vec a = splat(layer_.output_weight[neurons.begin + r]);
        unsigned bits = 0;
#pragma GCC unroll 4
        for (int v = 0; v < kVecs; ++v) {
          if (v >= vecs) break;
          const Vec value = load(z[r] + i + v * kLanes) + c;
          bits |= active_bits(value) << v * kLanes;
          sum[v] += a * where_active(value, value);
        }
        if (mask) mask[r] = static_cast<std::uint16_t>(bits);
      }
      for (int v = 0; v < kVecs; ++v) store(y + i + v * kLanes, load(y + i + v * kLanes) + sum[v]);
    }
  }

  void finish_outputs(Range neurons, Range samples, Block z, Block y) const {
    for (Index i = 0; i < z.stride; i += kLanes) {
      float* kept = saved_.data ? saved_.activations(samples.begin + i, neurons.begin) : nullptr;
      for (Index r = 0; r < neurons.size; ++r) {
        const Vec value = i < samples.size ? load(z[r] + i) + bias(neurons.begin + r) : Vec{};
        const Vec activation = where_active(value, value);
        store(z[r] + i, activation);
        if (kept) store(kept + r * kWord, activation);
      }
    }
    multiply({layer_.output_weight + neurons.begin, layer_.m, 1}, layer_.k,
             Right::plain(z.data, z.stride), samples.size, neurons.size, y, true);
  }

  void add_partial_outputs(Range samples, float* y) const {
    for (Index j = 0; j < layer_.k; ++j) {
      for (Index i = samples.begin; i < samples.end(); ++i) {
        double sum = layer_.output_bias ? layer_.output_bias[j] : 0;
        for (Index part = 0; part < neurons_.count(); ++part)
          sum += partial_y_[(part * layer_.k + j) * n_ + i];
        y[i * layer_.k + j] = static_cast<float>(sum);
      }
    }
  }

  const Layer layer_;
  const float* x_;
  const Index n_;
  const Saved saved_;
  const bool with_norm_;
  const int threads_;
  const Blocks samples_, neurons_;
  const Index packed_size_;
  Buffer<float> packed_;
  std::vector<SparseProduct> sparse_;
  Buffer<Workspace> work_;
  Buffer<float> partial_y_;  // (neuron ranges, k, n)
  Buffer<double> partial_norm_;
};

}  // namespace pathnet
