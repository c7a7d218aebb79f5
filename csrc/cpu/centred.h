// A step with a centre. A row needs its bias's gradient, so the gradients are stored first.
#pragma once

#include "route.h"

namespace pathnet {

inline Index gradient_floats(Index d, Index m, Index k) { return m * (d + 1 + k) + k; }

inline Gradients gradients_in(Out scratch, const Weights& layer) {
  const Index m = layer.m, d = layer.d, k = layer.k;
  float* first = reach(scratch, gradient_floats(d, m, k));
  return {first, first + m * d, first + m * (d + 1),
          layer.output_bias ? first + m * (d + 1 + k) : nullptr};
}

// Adam in the coordinates of x - centre, where the bias is c + b.centre. That conditions it much
// better on inputs with an offset. The weights, and so the objective, stay in their own.
inline void centred_step(const Weights& layer, In centre, const Gradients& stored,
                         const Update<Adam>& adam) {
  const Index d = layer.d, m = layer.m;
  const In rows = bounded(stored.hidden_weight, m * d), biases = bounded(stored.hidden_bias, m);
  put_all(adam.hidden_bias, 0, biases, m);
  put_all(adam.output_weight, 0, bounded(stored.output_weight, layer.k * m), layer.k * m);
  if (layer.output_bias)
    put_all(adam.output_bias, 0, bounded(stored.output_bias, layer.k), layer.k);
  const Adam rule = adam.hidden_weight;
  for (Index neuron = 0; neuron < m; ++neuron) {
    const Vec grad_bias = splat(biases[neuron]);
    Vec moved{};
    const auto step = [&](Index c, Index count) PATHNET_INLINED {
      const Index at = neuron * d + c;
      const Vec mean = load(centre + c, count);
      moved += mean * rule.put(at, load(rows + at, count) - grad_bias * mean, count);
    };
    Index c = 0;
    for (; c + kLanes <= d; c += kLanes) step(c, kLanes);
    if (c < d) step(c, d - c);
    layer.hidden_bias[neuron] -= sum_lanes(moved);
  }
}

template <class Route>
Status step_with_centre(Route route, const Call& call, ConstBlock grad_y, const Step& step,
                        float grad_norm) {
  const Weights& layer = call.layer;
  const Buffer<float> scratch(gradient_floats(layer.d, layer.m, layer.k));
  const Gradients stored = gradients_in(scratch.get(), layer);
  const Status status = route.backward_to_weights(call, grad_y, storing(layer, stored, grad_norm));
  [[maybe_unused]] FlushDenormals flush;
  centred_step(layer, bounded(step.centre, layer.d), stored, stepping<Adam>(layer, step, 0));
  return status;
}

}  // namespace pathnet
