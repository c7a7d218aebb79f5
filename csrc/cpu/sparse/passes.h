// The sparse route's forward and backward. With H the activations and G = s (g A) * M:
//
//   y = s H A^T     dA = s g^T H     dW = G^T x     dc = G^T 1     dx = G W
//
// Either returns kNotSparse, with nothing that counts written, where a dense route must serve.
#pragma once

#include "../route.h"
#include "products.h"

namespace pathnet::sparse {

// `activity`, if it is not null, gets each neuron's sum of activations.
inline Status forward(const RouteSpec& spec, const Parameters& parameters, const float* x, Index n,
                      const Dropout& dropout, const Lists& saved, Index capacity, float* y,
                      float* activity, int threads) {
  const Weights layer(spec, parameters);
  if (!all_finite(layer.output_weight, layer.k * layer.m)) return kNotSparse;
  {
    RouteSpec hidden = spec;
    hidden.k = 1, hidden.order = 0;
    Finder finder(n, layer.m, capacity, dropout);
    Call call(hidden, parameters, x, n, nullptr, threads);
    call.saved = &finder;
    Forward<Saved>(call).run(Buffer<float>(n).get());
    if (finder.failed()) return kNotSparse;
    finder.sort_by_neuron(saved);
  }
  sum_lists(saved, bounded(activity, layer.m));
  prefer_huge_pages(y, n * layer.k);
  gather_flipped(Bands(saved, n, threads), {layer.output_weight, layer.m, layer.k, true},
                 {bounded(y, n * layer.k), n, layer.k, false},
                 {layer.output_scale, layer.output_bias}, threads);
  return kDone;
}

// It leaves the output bias's gradient to the caller.
inline Status backward(const Weights& layer, In x, Index n, const Dropout& dropout,
                       const Lists& saved, In grad_y, In grad_activity, float* grad_x,
                       const Gradients& out, int threads) {
  const Index d = layer.d, m = layer.m, k = layer.k;
  if (!all_finite(grad_y, n * k)) return kNotSparse;
  prefer_huge_pages(out.output_weight, k * m);
  prefer_huge_pages(out.hidden_weight, m * d);
  prefer_huge_pages(grad_x, n * d);
  const Bands active(saved, n, threads);
  const Matrix<In> g{grad_y, n, k, false};
  const Out grad_output_weight = bounded(out.output_weight, k * m);
  if (!grad_x && !out.hidden_weight && !out.hidden_bias) {
    if (grad_output_weight)
      gather(active, g, {grad_output_weight, m, k, true}, {layer.output_scale}, threads);
    return kDone;
  }

  const Buffer<Entry> entries(saved.total());
  output_backward(active, layer, g, grad_activity,
                  static_cast<float>(1 / (1 - dropout.probability)), grad_output_weight,
                  entries.get(), threads);
  const Bands hidden({m, saved.starts, entries.get()}, n, threads);
  sum_lists(hidden.lists, bounded(out.hidden_bias, m));
  if (out.hidden_weight)
    gather(hidden, {x, n, d, false}, {bounded(out.hidden_weight, m * d), m, d, false}, {}, threads);
  if (grad_x)
    gather_flipped(hidden, {layer.hidden_weight, m, d, false},
                   {bounded(grad_x, n * d), n, d, false}, {}, threads);
  return kDone;
}

}  // namespace pathnet::sparse
