// A neuron's mass, and its subgradient.
#pragma once

#include "norm.h"

namespace pathnet {

// |(b, c)|
template <class Warp>
PATHNET_BODY float incoming_norm(const Warp& warp, const Neuron& neuron, Norm norm) {
  const float* row = neuron.row;
  const float sum = warp.template sum<float>(neuron.d, [=](Index i) { return norm.term(row[i]); });
  return norm.size(sum + norm.term(neuron.bias));
}

// |a|, a column at a time.
template <class Warp>
PATHNET_BODY float outgoing_norm(const Warp& warp, const Neuron& neuron, Norm norm) {
  return norm.size(
      warp.template sum<float>(neuron.k, [=](Index j) { return norm.term(neuron.output(j)); }));
}

template <class Warp>
PATHNET_BODY void put_mass(const Warp& warp, const Layer& layer, Index index, float* masses) {
  const Neuron neuron(layer, index);
  const Norm norm{layer.order};
  const float mass = outgoing_norm(warp, neuron, norm) * incoming_norm(warp, neuron, norm);
  warp.for_each(1, [=](Index) { masses[index] = mass; });
}

PATHNET_BODY void put(float* to, float value, bool accumulate) {
  *to = accumulate ? *to + value : value;
}

// The subgradient in b and c.
template <class Warp>
PATHNET_BODY void incoming_subgradient(const Warp& warp, const Neuron& neuron, Index index,
                                       Norm norm, float pull, const Gradients& out,
                                       bool accumulate) {
  if (out.hidden_weight) {
    const float* row = neuron.row;
    float* to = out.hidden_weight + index * neuron.d;
    warp.for_each(neuron.d,
                  [=](Index i) { put(to + i, pull * norm.direction(row[i]), accumulate); });
  }
  if (out.hidden_bias)
    warp.for_each(1, [=](Index) {
      put(out.hidden_bias + index, pull * norm.direction(neuron.bias), accumulate);
    });
}

// The whole subgradient of p * mass.
template <class Warp>
PATHNET_BODY void subgradient(const Warp& warp, const Layer& layer, Index index, float p,
                              const Gradients& out, bool accumulate) {
  const Neuron neuron(layer, index);
  const Norm norm{layer.order};
  const float in = incoming_norm(warp, neuron, norm), on = outgoing_norm(warp, neuron, norm);
  incoming_subgradient(warp, neuron, index, norm, norm.pull(p, in, on), out, accumulate);
  if (!out.output_weight) return;
  const float pull = norm.pull(p, on, in);
  warp.for_each(neuron.k, [=](Index j) {
    put(out.output_weight + j * neuron.m + index, pull * norm.direction(neuron.output(j)),
        accumulate);
  });
}

}  // namespace pathnet
