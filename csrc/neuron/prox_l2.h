// The exact proximal step of one neuron under the l2 path norm: minimise
//   |v - x|^2 / 2 + |w - y|^2 / 2 + t |v|_2 |w|_2.
//
// Both sides keep their directions, which leaves a quadratic in their two lengths. Its minimum
// is its stationary point if that is feasible and t < 1. Otherwise the shorter side goes to zero.
#pragma once

#include "neuron.h"

namespace pathnet {

// A neuron with a weight that is not finite is left as is.
template <class Warp>
PATHNET_BODY void prox_l2(const Warp& warp, const Layer& layer, Index index, double t) {
  const Neuron neuron(layer, index);
  float* row = neuron.row;
  const auto square = [](double weight) { return weight * weight; };
  const double x =
      sqrt(warp.template sum<double>(neuron.k, [=](Index j) { return square(neuron.output(j)); }));
  const double y = sqrt(square(neuron.bias) + warp.template sum<double>(neuron.d, [=](Index i) {
    return square(row[i]);
  }));
  if (!is_finite(x) || !is_finite(y)) return;

  const bool inside = x > t * y && y > t * x;
  const double outputs = inside ? (1 - t * y / x) / (1 - t * t) : x > y;
  const double inputs = inside ? (1 - t * x / y) / (1 - t * t) : x <= y;
  warp.sync();
  warp.for_each(neuron.d, [=](Index i) { row[i] = static_cast<float>(inputs * row[i]); });
  if (float* bias = layer.hidden_bias)
    warp.for_each(1, [=](Index) { bias[index] = static_cast<float>(inputs * neuron.bias); });
  warp.for_each(neuron.k, [=](Index j) {
    neuron.output(j) = static_cast<float>(outputs * neuron.output(j));
  });
}

}  // namespace pathnet
