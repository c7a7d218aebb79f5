// A neuron's mass |a|_1 (|b|_1 + |c|), and its subgradient with sign(0) = 0.
#pragma once

#include "neuron.h"

namespace pathnet {

// |b|_1 + |c|
template <class Warp>
PATHNET_BODY float incoming_norm(const Warp& warp, const Neuron& neuron) {
  const float* row = neuron.row;
  return warp.template sum<float>(neuron.d, [=](Index i) { return fabsf(row[i]); }) +
         fabsf(neuron.bias);
}

// |a|_1, a column at a time.
template <class Warp>
PATHNET_BODY float outgoing_norm(const Warp& warp, const Neuron& neuron) {
  return warp.template sum<float>(neuron.k, [=](Index j) { return fabsf(neuron.output(j)); });
}

template <class Warp>
PATHNET_BODY void put_mass(const Warp& warp, const Layer& layer, Index index, float* masses) {
  const Neuron neuron(layer, index);
  const float mass = outgoing_norm(warp, neuron) * incoming_norm(warp, neuron);
  warp.for_each(1, [=](Index) { masses[index] = mass; });
}

// *to (+)= scale * sign(weight)
PATHNET_BODY void put_sign(float* to, float scale, float weight, bool accumulate) {
  const float sign = (weight > 0 ? 1.0f : 0.0f) - (weight < 0 ? 1.0f : 0.0f);
  *to = accumulate ? *to + scale * sign : scale * sign;
}

// The subgradient of p * mass in b and c, where `pull` is p |a|_1.
template <class Warp>
PATHNET_BODY void incoming_subgradient(const Warp& warp, const Neuron& neuron, Index index,
                                       float pull, const Gradients& out, bool accumulate) {
  if (out.hidden_weight) {
    const float* row = neuron.row;
    float* to = out.hidden_weight + index * neuron.d;
    warp.for_each(neuron.d, [=](Index i) { put_sign(to + i, pull, row[i], accumulate); });
  }
  if (out.hidden_bias)
    warp.for_each(1,
                  [=](Index) { put_sign(out.hidden_bias + index, pull, neuron.bias, accumulate); });
}

// The whole subgradient of p * mass.
template <class Warp>
PATHNET_BODY void subgradient(const Warp& warp, const Layer& layer, Index index, float p,
                              const Gradients& out, bool accumulate) {
  const Neuron neuron(layer, index);
  incoming_subgradient(warp, neuron, index, p * outgoing_norm(warp, neuron), out, accumulate);
  if (!out.output_weight) return;
  const float pull = p * incoming_norm(warp, neuron);
  warp.for_each(neuron.k, [=](Index j) {
    put_sign(out.output_weight + j * neuron.m + index, pull, neuron.output(j), accumulate);
  });
}

}  // namespace pathnet
