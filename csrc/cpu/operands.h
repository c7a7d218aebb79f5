// The caller's arrays, with their bounds.
#pragma once

#include "../neuron/norm.h"
#include "primitives/block.h"

namespace pathnet {

constexpr int kMostOutputs = 128;  // of the dense route, as in kernels/cpu/costs.py

struct Weights {
  Weights(const RouteSpec& spec, const Parameters& parameters)
      : d(spec.d),
        m(spec.m),
        k(spec.k),
        norm{spec.order},
        output_scale(static_cast<float>(spec.output_scale)),
        hidden_weight(bounded(parameters.hidden_weight, m * d)),
        hidden_bias(bounded(parameters.hidden_bias, m)),
        output_weight(bounded(parameters.output_weight, k * m)),
        output_bias(bounded(parameters.output_bias, k)) {}

  float bias(Index neuron) const { return hidden_bias ? hidden_bias[neuron] : 0; }
  ConstBlock hidden_matrix() const { return matrix(hidden_weight, m, d); }
  ConstBlock output_matrix() const { return matrix(output_weight, k, m); }

  Index d, m, k;
  Norm norm;
  float output_scale;
  Out hidden_weight, hidden_bias, output_weight, output_bias;
};

// Norm::term and pull * Norm::direction, on vectors.
PATHNET_INLINE Vec terms(Norm norm, Vec v) { return norm.order == 2 ? v * v : magnitude(v); }
PATHNET_INLINE Vec pulled(Norm norm, Vec pull, Vec v) {
  return norm.order == 2 ? pull * v : times_sign(pull, v);
}

// |a| for `count` neurons from `first` on, read along the rows of the output weights.
inline void outgoing_norms(const Weights& layer, Index first, Index count, Out norms) {
  for (Index j = 0; j < layer.k; ++j) {
    const bool takes_root = layer.norm.order == 2 && j + 1 == layer.k;
    for (Index r = 0; r < count; r += kLanes) {
      Vec sum = terms(layer.norm, load(layer.output_weight + j * layer.m + first + r, count - r));
      if (j > 0) sum += load(norms + r, count - r);
      store(norms + r, takes_root ? root(sum) : sum, count - r);
    }
  }
}

// What every pass over a batch is given.
struct Call {
  // What the forward saves starts with each neuron's incoming norm. It is null in inference.
  Call(const RouteSpec& spec, const Parameters& parameters, const float* x, Index n, float* saved,
       int threads, double known_density = -1)
      : layer(spec, parameters),
        x(matrix_at(x, n, layer.d)),
        n(n),
        incoming(bounded(saved, layer.m)),
        saved(saved ? saved + round_up(layer.m, kLine) : nullptr),
        blocks(spec.blocks),
        threads(threads),
        density(known_density) {}

  Weights layer;
  ConstBlock x;  // (n, d)
  Index n;
  Out incoming;
  float* saved;  // the rest, in the route's layout
  CacheBlocks blocks;
  int threads;
  double density;  // the fraction of x that is not zero, or negative if it has to be estimated
};

}  // namespace pathnet
