// The exact proximal step of one neuron under the l1 path norm. With x its output weights and
// y = (b, c), minimise
//   |v - x|^2 / 2 + |w - y|^2 / 2 + t |v|_1 |w|_1.
//
// Given V = |v|_1, the best w is soft(y, tV) and the best v is soft(x, theta), where
// theta = (X_p - V) / p if p outputs survive and X_p is the sum of their sizes. That leaves a
// function F(V), with derivative
//   F'(V) = t * sum(max(|y| - tV, 0)) - (X_p - V) / p.
// For each p this derivative is convex and piecewise linear. Newton's method, from the right, lands
// on its last root in finitely many steps or shows that there is none. So y needs no sorting,
// at any step size. The answer is the best of those roots and V = 0.
#pragma once

#include "path_norm.h"

namespace pathnet {

// The last root of F' in (low, high] with p survivors, or 0 if there is none.
template <class Warp>
PATHNET_BODY double last_root(const Warp& warp, const Neuron& neuron, double t, double p,
                              double x_sum, double low, double high) {
  const float* row = neuron.row;
  const double bias = fabsf(neuron.bias);
  double v = high, previous = -1;
  while (true) {
    const double cut = t * v;
    const double q = (bias > cut) + warp.template sum<double>(neuron.d, [=](Index i) {
      return fabsf(row[i]) > cut ? 1.0 : 0.0;
    });
    if (q == previous) return v;
    previous = q;
    const double y_sum =
        (bias > cut ? bias : 0) + warp.template sum<double>(neuron.d, [=](Index i) {
          const double size = fabsf(row[i]);
          return size > cut ? size : 0.0;
        });
    // Where the derivative is not positive, the right end itself is the candidate.
    const double curvature = 1 - p * q * t * t, intercept = x_sum - t * p * y_sum;
    if (curvature * v <= intercept) return v;
    if (!(curvature > 0)) return 0;
    v = fmin(v, intercept / curvature);
    if (!(v > low)) return 0;
  }
}

// F(V) - F(0), less the outputs' part.
template <class Warp>
PATHNET_BODY double incoming_cost(const Warp& warp, const Neuron& neuron, double cut) {
  const auto huber = [=](double size) {
    const double moved = size < cut ? size : cut;
    return moved * (size - moved / 2);
  };
  const float* row = neuron.row;
  return huber(fabsf(neuron.bias)) +
         warp.template sum<double>(neuron.d, [=](Index i) { return huber(fabsf(row[i])); });
}

PATHNET_BODY float soft_threshold(float value, double cut) {
  const double size = fabsf(value) - cut;
  return size > 0 ? copysignf(static_cast<float>(size), value) : 0.0f;
}

// `sizes` holds |x| in descending order. A neuron with a weight that is not finite is left as is.
template <class Warp>
PATHNET_BODY void prox(const Warp& warp, const Layer& layer, Index index, const float* sizes,
                       double t) {
  const Neuron neuron(layer, index);
  const float in = incoming_norm(warp, neuron, Norm{1}), out = outgoing_norm(warp, neuron, Norm{1});
  if (!is_finite(in) || !is_finite(out)) return;

  double best_cost = 0, best_v = 0, best_theta = sizes[0];
  double x_sum = 0, x_squares = 0;
  for (Index p = 1; p <= neuron.k; ++p) {
    const double size = sizes[p - 1], next = p < neuron.k ? sizes[p] : 0;
    x_sum += size, x_squares += size * size;
    if (size == next) continue;
    const double v = last_root(warp, neuron, t, p, x_sum, x_sum - p * size, x_sum - p * next);
    if (v == 0) continue;
    const double theta = (x_sum - v) / p;
    const double cost = (p * theta * theta - x_squares) / 2 + incoming_cost(warp, neuron, t * v);
    if (cost < best_cost) best_cost = cost, best_v = v, best_theta = theta;
  }

  warp.sync();
  float* row = neuron.row;
  const double cut = t * best_v;
  if (cut > 0) {
    warp.for_each(neuron.d, [=](Index i) { row[i] = soft_threshold(row[i], cut); });
    if (float* bias = layer.hidden_bias)
      warp.for_each(1, [=](Index) { bias[index] = soft_threshold(neuron.bias, cut); });
  }
  warp.for_each(neuron.k,
                [=](Index j) { neuron.output(j) = soft_threshold(neuron.output(j), best_theta); });
}

template <class Warp>
PATHNET_BODY void prox_one_output(const Warp& warp, Layer layer, Index index, double t) {
  layer.k = 1;  // as a constant, it keeps `size` in a register
  const float size = fabsf(layer.output_weight[index]);
  prox(warp, layer, index, &size, t);
}

}  // namespace pathnet
