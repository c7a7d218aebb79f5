// The caller's arrays, with their bounds.
#pragma once

#include "../neuron/norm.h"
#include "primitives/simd.h"

namespace pathnet {

constexpr int kMostOutputs = 128;  // of the dense route, as in kernels/cpu/backend.py

struct Weights {
  explicit Weights(const Layer& layer)
      : d(layer.d),
        m(layer.m),
        k(layer.k),
        norm{layer.order},
        hidden_weight(bounded(layer.hidden_weight, m * d)),
        hidden_bias(bounded(layer.hidden_bias, m)),
        output_weight(bounded(layer.output_weight, k * m)),
        output_bias(bounded(layer.output_bias, k)) {}

  float bias(Index neuron) const { return hidden_bias ? hidden_bias[neuron] : 0; }

  Index d, m, k;
  Norm norm;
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
  Call(const Layer& layer, const float* x, Index n, float* saved, const Tiles& tiles, int threads,
       double known_density = -1)
      : layer(layer),
        x(bounded(x, n * layer.d)),
        n(n),
        incoming(bounded(saved, layer.m)),
        saved(saved ? saved + round_up(layer.m, kLine) : nullptr),
        tiles(tiles),
        threads(threads),
        density(known_density) {}

  Weights layer;
  In x;  // (n, d)
  Index n;
  Out incoming;
  void* saved;  // the rest, in the route's layout
  Tiles tiles;
  int threads;
  double density;  // the fraction of x that is not zero, or negative if it has to be estimated
};

}  // namespace pathnet
