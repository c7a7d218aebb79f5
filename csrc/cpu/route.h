// A fused route's calls, put together from its parts.
#pragma once

#include "dense/input_backward.h"
#include "dense/weight_backward.h"
#include "forward.h"
#include "mask/input_backward.h"
#include "mask/weight_backward.h"
#include "primitives/huge_pages.h"

namespace pathnet {

// The `input_backward` that it calls is that of SavedLayout's namespace.
template <class SavedLayout, template <class> class WeightPass>
struct Route {
  using Saved = SavedLayout;
  template <class Rule>
  using WeightBackward = WeightPass<Rule>;

  static Status forward(const Call& call, float* y, float* norm) {
    const auto run = [&](auto pass) {
      const float total = pass.run(bounded(y, call.n * call.layer.k));
      if (norm) *norm = total;
      return pass.skips_zeros() ? kSkippedZeros : kDone;
    };
    return call.saved ? run(Forward<Saved>(call)) : run(Forward<NothingSaved>(call));
  }

  static void backward_to_input(const Call& call, ConstBlock grad_y, float* grad_x) {
    if (!grad_x) return;
    prefer_huge_pages(grad_x, call.n * call.layer.d);
    input_backward(call, Saved(call), grad_y, matrix_at(grad_x, call.n, call.layer.d));
  }

  template <class Rule>
  static Status backward_to_weights(const Call& call, ConstBlock grad_y,
                                    const Update<Rule>& update) {
    WeightBackward<Rule> pass(call, grad_y, update);
    pass.run();
    return pass.skips_zeros() ? kSkippedZeros : kDone;
  }
};

template <class Body>
Status on_route(RouteCode route, Body body) {
  return route == kMask ? body(Route<mask::Saved, mask::WeightBackward>{})
                        : body(Route<dense::Saved, dense::WeightBackward>{});
}

}  // namespace pathnet
