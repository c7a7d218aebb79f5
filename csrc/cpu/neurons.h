// The per-neuron kernels of ../neuron on the CPU. A task owns a block of neurons.
#pragma once

#include <functional>

#include "../neuron/prox.h"
#include "../neuron/prox_l2.h"
#include "primitives/tasks.h"

namespace pathnet {

struct HostWarp {
  template <class F>
  void for_each(Index count, F f) const {
#pragma omp simd
    for (Index i = 0; i < count; ++i) f(i);
  }

  template <class T, class F>
  T sum(Index count, F f) const {
    // Several vectors of partial sums, which hide the latency of an add.
    constexpr int kWays = 2 * sizeof(Vec) / sizeof(T);
    T total = 0;
    Index i = 0;
    if (count >= kWays) {
      T partial[kWays] = {};
      for (; i + kWays <= count; i += kWays) {
#pragma omp simd
        for (int way = 0; way < kWays; ++way) partial[way] += f(i + way);
      }
      for (int way = 0; way < kWays; ++way) total += partial[way];
    }
    for (; i < count; ++i) total += f(i);
    return total;
  }

  void sync() const {}
};

// A block reads a part of each row of the output weights, and short parts come slowly from memory.
constexpr Index kNeuronBlock = 2048;

inline int neuron_threads(const Layer& layer, int threads) {
  return threads_for(8.0 * layer.m * (layer.d + layer.k), threads);
}

inline Blocks neuron_blocks(const Layer& layer, int threads) {
  const Blocks blocks(layer.m, kNeuronBlock, kLine);
  return blocks.at_least(round_up(blocks.count(), neuron_threads(layer, threads)));
}

// |a| for a block of neurons, read along the rows of the output weights.
inline void outgoing_norms(const Layer& layer, Range neurons, Out norms) {
  const Norm norm{layer.order};
  Array<double, kNeuronBlock> sums = {};
  for (Index j = 0; j < layer.k; ++j) {
    const float* row = layer.output_weight + j * layer.m + neurons.begin;
    for (Index r = 0; r < neurons.size; ++r) sums[r] += norm.term(row[r]);
  }
  for (Index r = 0; r < neurons.size; ++r) norms[r] = norm.size(static_cast<float>(sums[r]));
}

inline float path_norm(const Layer& layer, int threads) {
  const Blocks blocks = neuron_blocks(layer, threads);
  Buffer<double> partial(blocks.count());
  run_tasks(blocks.count(), neuron_threads(layer, threads), [&](Index block, int) {
    const Range neurons = blocks[block];
    Array<float, kNeuronBlock> outgoing;
    outgoing_norms(layer, neurons, outgoing.get());
    double sum = 0;
    for (Index r = 0; r < neurons.size; ++r)
      sum += double{outgoing[r]} *
             incoming_norm(HostWarp{}, Neuron(layer, neurons.begin + r), {layer.order});
    partial[block] = sum;
  });
  double norm = 0;
  for (Index block = 0; block < blocks.count(); ++block) norm += partial[block];
  return static_cast<float>(norm);
}

inline void path_norm_backward(const Layer& layer, float p, const Gradients& out, bool accumulate,
                               int threads) {
  const Blocks blocks = neuron_blocks(layer, threads);
  run_tasks(blocks.count(), neuron_threads(layer, threads), [&](Index block, int) {
    const Range neurons = blocks[block];
    Array<float, kNeuronBlock> outgoing, pulls;
    const Norm norm{layer.order};
    outgoing_norms(layer, neurons, outgoing.get());
    for (Index r = 0; r < neurons.size; ++r) {
      const Neuron neuron(layer, neurons.begin + r);
      const float in = incoming_norm(HostWarp{}, neuron, norm);
      incoming_subgradient(HostWarp{}, neuron, neurons.begin + r, norm,
                           norm.pull(p, in, outgoing[r]), out, accumulate);
      pulls[r] = norm.pull(p, outgoing[r], in);
    }
    for (Index j = 0; out.output_weight && j < layer.k; ++j) {
      const Index first = j * layer.m + neurons.begin;
      const float* row = layer.output_weight + first;
      float* to = out.output_weight + first;
      HostWarp{}.for_each(neurons.size, [&](Index r) {
        put(to + r, pulls[r] * norm.direction(row[r]), accumulate);
      });
    }
  });
}

inline void prox_all(const Layer& layer, double step, int threads) {
  const Blocks blocks = neuron_blocks(layer, threads);
  const PerThread<float> scratch(layer.k, threads);
  run_tasks(blocks.count(), neuron_threads(layer, threads), [&](Index block, int thread) {
    float* sizes = reach(scratch[thread], layer.k);
    for (Index index = blocks[block].begin; index < blocks[block].end(); ++index) {
      if (layer.order == 2) {
        prox_l2(HostWarp{}, layer, index, step);
        continue;
      }
      // fmax drops NaN, which std::sort must not see.
      for (Index j = 0; j < layer.k; ++j)
        sizes[j] = std::fmax(std::abs(layer.output_weight[j * layer.m + index]), 0.0f);
      std::sort(sizes, sizes + layer.k, std::greater<float>());
      prox(HostWarp{}, layer, index, sizes, step);
    }
  });
}

}  // namespace pathnet
