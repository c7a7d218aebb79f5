// A fused route's calls, put together from its parts.
#pragma once

#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif

#include "dense/input_backward.h"
#include "dense/weight_backward.h"
#include "forward.h"
#include "mask/input_backward.h"
#include "mask/weight_backward.h"

namespace pathnet {

// A large, fresh output costs more in page faults than in arithmetic. Huge pages cut their
// number 512-fold. This is only advice, so its result is ignored.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index floats) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePage = 2 << 20;
  const Index begin = reinterpret_cast<std::intptr_t>(data), first = round_up(begin, kHugePage);
  const Index size = (begin + floats * Index{sizeof(float)} - first) / kHugePage * kHugePage;
  if (data && size >= 2 * kHugePage) madvise(reinterpret_cast<void*>(first), size, MADV_HUGEPAGE);
#endif
}

inline bool all_finite(In values, Index count) {
  Vec zeros[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes)
    for (int v = 0; v < 4; ++v) zeros[v] += 0 * load(values + i + v * kLanes);
  for (; i < count; i += kLanes) zeros[0] += 0 * load(values + i, count - i);
  return sum_lanes(zeros[0] + zeros[1] + zeros[2] + zeros[3]) == 0;
}

// The `input_backward` that it calls is that of SavedLayout's namespace.
template <class SavedLayout, template <class> class WeightPass>
struct Route {
  using Saved = SavedLayout;
  template <class Rule>
  using WeightBackward = WeightPass<Rule>;

  static Status forward(const Call& call, float* y, float* norm) {
    Forward<Saved> pass(call);
    const float total = pass.run(bounded(y, call.n * call.layer.k));
    if (norm) *norm = total;
    return pass.skips_zeros() ? kSkippedZeros : kDone;
  }

  static void backward_to_input(const Call& call, In grad_y, float* grad_x) {
    if (!grad_x) return;
    prefer_huge_pages(grad_x, call.n * call.layer.d);
    input_backward(call, Saved(call), grad_y, bounded(grad_x, call.n * call.layer.d));
  }

  template <class Rule>
  static Status backward_to_weights(const Call& call, In grad_y, const Update<Rule>& update) {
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
