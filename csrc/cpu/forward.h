// y = s relu(x W^T + c) A^T + output bias, and the path norm, in one pass over the weights.
//
// x is (n, d), y is (n, k), and s is the output scale. Each tile of x W^T is finished while it is
// in registers: it takes its bias, is saved in the route's layout, and adds its part of y.
#pragma once

#include "preactivations.h"

namespace pathnet {

// The saved layout of inference. A layout's `keep` takes one neuron's row of a tile of z + c.
struct NothingSaved {
  explicit NothingSaved(const Call&) {}

  template <int Vecs>
  void keep(const Vec (&)[Vecs], Index /*sample*/, Index /*neuron*/) const {}
};

// Finishes one block of z, which is (neurons, samples).
template <class Saved>
struct ForwardEpilogue {
  Saved saved;
  Index first_neuron, first_sample;
  In biases;
  ConstBlock output_weights;  // (k, neurons), with zeros up to whole strips
  Block y;                    // (k, samples), added to

  template <int Vecs>
  PATHNET_INLINE void finish(Tile<Vecs> tile, Range rows, Range columns) const {
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r) {
      Vec(&z)[Vecs] = tile.sums[r];
      if (r == 0 || r < rows.size) {
        const Vec bias = splat(biases[rows.begin + r]);
#pragma GCC unroll 4
        for (int v = 0; v < Vecs; ++v) z[v] += bias;
        saved.keep(z, first_sample + columns.begin, first_neuron + rows.begin + r);
#pragma GCC unroll 4
        for (int v = 0; v < Vecs; ++v) z[v] = where_active(z[v], z[v]);
      } else {
#pragma GCC unroll 4
        for (int v = 0; v < Vecs; ++v) z[v] = Vec{};
      }
    }
    add_outputs(tile, output_weights.columns_in({rows.begin, kTileRows}), y.columns_in(columns));
  }

  PATHNET_NOINLINE void finish_stored(ConstBlock z, Range neurons, Range samples) const {
    const ForwardEpilogue epilogue = *this;  // a copy, which no store below can alias
    for (Index c = samples.begin; c < samples.end(); c += kPanel) {
      const Range columns = at_most(kPanel, c, samples.end());
      with_vectors<kTileVecs>(columns.size, [&](auto vecs) PATHNET_INLINED {
        for (Index r = neurons.begin; r < neurons.end(); r += kTileRows) {
          const Range rows = at_most(kTileRows, r, neurons.end());
          epilogue.finish(load_tile<vecs>(z.part(rows, columns)), rows, columns);
        }
      });
    }
  }

 private:
  template <int Vecs>
  static PATHNET_INLINE void add_outputs(const Tile<Vecs>& activations, ConstBlock weights,
                                         Block sums) {
    Index j = 0;
    do {
      Vec sum[Vecs];
#pragma GCC unroll 4
      for (int v = 0; v < Vecs; ++v) sum[v] = load(sums[j] + v * kLanes);
#pragma GCC unroll 6
      for (int r = 0; r < kTileRows; ++r) {
        const Vec weight = splat(weights[j][r]);
#pragma GCC unroll 4
        for (int v = 0; v < Vecs; ++v) sum[v] += weight * activations.sums[r][v];
      }
#pragma GCC unroll 4
      for (int v = 0; v < Vecs; ++v) store(sums[j] + v * kLanes, sum[v]);
    } while (++j < sums.rows);
  }
};

template <class Saved>
class Forward {
 public:
  explicit Forward(const Call& call)
      : layer_(call.layer),
        n_(call.n),
        saved_(call),
        incoming_(call.incoming),
        z_(call),
        output_weights_(layer_.k * kWeightStride, z_.threads),
        block_y_(layer_.k * z_.sample_blocks.largest(), z_.threads),
        partial_y_(ranges() * layer_.k * round_up(n_, kLine)),
        partial_norm_(ranges()) {}

  bool skips_zeros() const { return z_.skips_zeros(); }

  // Returns the path norm, or 0 if it was not asked for.
  float run(Out y) {
    z_.run([&](Range samples, Index range, int thread) { run_task(samples, range, thread); });
    run_tasks(z_.sample_blocks.count(), threads_for(8.0 * ranges() * layer_.k * n_, z_.threads),
              [&](Index block, int) { add_partial_outputs(z_.sample_blocks[block], y); });
    double norm = 0;
    for (Index range = 0; range < ranges(); ++range) norm += partial_norm_[range];
    return static_cast<float>(layer_.output_scale * norm);
  }

 private:
  static constexpr Index kWeightStride = round_up(kMostForwardNeurons + kTileRows, kLine);

  Index ranges() const { return z_.neuron_ranges.count(); }

  // One range of neurons' part of the output, as (k, n).
  Block partial_y(Index range) const {
    return padded(partial_y_.get(), ranges() * layer_.k, n_).rows_in({range * layer_.k, layer_.k});
  }

  // Each block of neurons is summed apart, which keeps the rounding error of a wide layer small.
  void run_task(Range samples, Index range, int thread) {
    const Block total_y = partial_y(range).columns_in(samples);
    const Block block_y = padded(block_y_[thread], layer_.k, samples.size);
    Array<float, kMostForwardNeurons> norms;
    const Out row_norms = layer_.norm.order && samples.begin == 0 ? norms.get() : Out{};
    double norm = 0;
    zero(total_y);
    z_.for_each_block(range, [&](Range neurons) {
      zero(block_y);
      z_.finish(neurons, samples, thread, row_norms,
                ForwardEpilogue<Saved>{saved_, neurons.begin, samples.begin, biases(neurons),
                                       output_weights(neurons, thread), block_y});
      copy(block_y, total_y, true);
      if (row_norms) norm += total_mass(neurons, row_norms);
    });
    if (samples.begin == 0) partial_norm_[range] = norm;
  }

  In biases(Range neurons) const {
    static constexpr Array<float, kMostForwardNeurons> kZeros = {};
    if (!layer_.hidden_bias) return kZeros.get();
    return narrowed(layer_.hidden_bias + neurons.begin, neurons.size);
  }

  ConstBlock output_weights(Range neurons, int thread) const {
    const Block to = padded(output_weights_[thread], layer_.k, kWeightStride);
    const Index copied = round_up(neurons.size, kLanes), read = round_up(neurons.size, kTileRows);
    copy(layer_.output_matrix().columns_in(neurons), to);
    if (read > copied) zero(to.columns_in({copied, round_up(read - copied, kLanes)}));
    return to;
  }

  double total_mass(Range neurons, In row_norms) const {
    double total = 0;
    Array<float, kMostForwardNeurons> outgoing;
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
        for (Index range = 0; range < ranges(); ++range) sum += partial_y(range)[j][i];
        y[i * layer_.k + j] = static_cast<float>(layer_.output_scale * sum + bias);
      }
    }
  }

  const Weights layer_;
  const Index n_;
  const Saved saved_;
  const Out incoming_;
  Preactivations z_;
  PerThread<float> output_weights_, block_y_;
  Buffer<float> partial_y_;
  Buffer<double> partial_norm_;
};

}  // namespace pathnet
