// The sparse route's forward and backward. With H the activations and G = (g A) * M:
//
//   y = s H A^T + output bias     dA = g^T H     dW = G^T x     dc = G^T 1     dx = G W
//
// Either returns kNotSparse where another route must serve. Its results then mean nothing.
#pragma once

#include "../preactivations.h"
#include "../primitives/huge_pages.h"
#include "gather.h"

namespace pathnet::sparse {

// Lists the active pairs in `saved`. Returns false if they do not fit, or if z is not finite.
inline bool find_pairs(const Call& call, const Dropout& dropout, const Lists& saved,
                       Index capacity) {
  Finder finder(call.n, call.layer.m, capacity, dropout);
  Preactivations z(call);
  z.run([&](Range samples, Index range, int thread) {
    z.for_each_block(range, [&](Range neurons) {
      if (!finder.failed())
        finder.take(call.layer, neurons, samples, z.stored(neurons, samples, thread));
    });
  });
  if (finder.failed()) return false;
  finder.sort_by_neuron(saved);
  return true;
}

// `activity`, unless it is null, gets each neuron's sum of activations.
inline Status forward(const Call& call, const Dropout& dropout, const Lists& saved, Index capacity,
                      float* y, float* activity) {
  const Weights& layer = call.layer;
  if (!all_finite(layer.output_weight, layer.k * layer.m)) return kNotSparse;
  if (!find_pairs(call, dropout, saved, capacity)) return kNotSparse;
  sum_lists(saved, bounded(activity, layer.m));
  prefer_huge_pages(y, call.n * layer.k);
  gather_flipped(Bands(saved, call.n, call.threads), {layer.output_matrix(), true},
                 {matrix_at(y, call.n, layer.k), false}, {layer.output_scale, layer.output_bias},
                 call.threads);
  return kDone;
}

// `grad_y` already includes the output scale. The output bias's gradient is left to the caller.
inline Status backward(const Call& call, const Dropout& dropout, const Lists& saved,
                       ConstBlock grad_y, In grad_activity, float* grad_x, const Gradients& out) {
  const Weights& layer = call.layer;
  const Index n = call.n, d = layer.d, m = layer.m, k = layer.k;
  const int threads = call.threads;
  if (!all_finite(grad_y.data, n * k)) return kNotSparse;
  prefer_huge_pages(out.output_weight, k * m);
  prefer_huge_pages(out.hidden_weight, m * d);
  prefer_huge_pages(grad_x, n * d);
  const Bands active(saved, n, threads);
  const Result grad_output_weight{matrix_at(out.output_weight, k, m), true};
  if (!grad_x && !out.hidden_weight && !out.hidden_bias) {
    if (out.output_weight) gather(active, {grad_y, false}, grad_output_weight, {}, threads);
    return kDone;
  }

  const Buffer<Entry> entries(saved.total());
  output_backward(active, layer, grad_y, grad_activity,
                  static_cast<float>(1 / (1 - dropout.probability)), grad_output_weight,
                  entries.get(), threads);
  const Bands hidden({m, saved.starts, entries.get()}, n, threads);
  sum_lists(hidden.lists, bounded(out.hidden_bias, m));
  if (out.hidden_weight)
    gather(hidden, {call.x, false}, {matrix_at(out.hidden_weight, m, d), false}, {}, threads);
  if (grad_x)
    gather_flipped(hidden, {layer.hidden_matrix(), false}, {matrix_at(grad_x, n, d), false}, {},
                   threads);
  return kDone;
}

}  // namespace pathnet::sparse
