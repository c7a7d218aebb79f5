// The C interface of the CPU library. Callers have checked shapes: n, d, m >= 1, and
// 1 <= k <= kMostOutputs for the products. Each kernel returns 0, or 1 if memory ran out.
#include <sys/mman.h>

#include "forward.h"
#include "input_backward.h"
#include "neurons.h"
#include "weight_backward.h"

using namespace pathnet;

namespace {

struct AdamStep {
  AdamState states[4];  // in the order of Layer's arrays
  AdamSettings settings;
  double penalty, allowance;
};

template <class Body>
int guarded(Body body) {
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

// A large, fresh output costs more in page faults than in arithmetic. Huge pages cut their
// number 512-fold. This is only advice, so its result is ignored.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index floats) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePage = 2 << 20;
  const Index begin = reinterpret_cast<std::intptr_t>(data), first = round_up(begin, kHugePage);
  const Index size = (begin + floats * Index{sizeof(float)} - first) / kHugePage * kHugePage;
  if (data && size >= 2 * kHugePage) madvise(reinterpret_cast<void*>(first), size, MADV_HUGEPAGE);
#endif
}

bool all_finite(const float* values, Index count) {
  return HostWarp{}.sum<float>(count, [=](Index i) { return values[i] * 0; }) == 0;
}

}  // namespace

PATHNET_EXPORT int pathnet_abi_version() { return kAbiVersion; }

// The widest build that this CPU runs: 0 portable, 1 AVX2, 2 AVX-512.
PATHNET_EXPORT int pathnet_instruction_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? 2 : 1;
#else
  return 0;
#endif
}

// `norm` and `saved` may be null.
PATHNET_EXPORT int pathnet_forward(const Layer* layer, const float* x, Index n, float* y,
                                   float* norm, void* saved, int threads) {
  return guarded([&] {
    if (layer->k > 1) prefer_huge_pages(saved, n * layer->m);
    const float total = Forward(*layer, x, n, saved, norm, threads).run(y);
    if (norm) *norm = total;
  });
}

// `grad_norm` and `grad_x` may be null.
PATHNET_EXPORT int pathnet_backward(const Layer* layer, const float* x, Index n, void* saved,
                                    const float* grad_y, const float* grad_norm, float* grad_x,
                                    const Gradients* out, int threads) {
  return guarded([&] {
    const Batch batch{x, grad_y, {saved, layer->m}, n};
    prefer_huge_pages(grad_x, n * layer->d);
    prefer_huge_pages(out->hidden_weight, layer->m * layer->d);
    if (grad_x) InputBackward(*layer, batch, threads).run(grad_x);
    const Targets targets{Target(out->hidden_weight), Target(out->hidden_bias),
                          Target(out->output_weight), Target(out->output_bias)};
    WeightBackward(*layer, batch, grad_norm, targets, threads).run();
  });
}

// Changes nothing unless the loss, the norm, x and grad_y are all finite.
PATHNET_EXPORT int pathnet_adam_step(const Layer* layer, const float* x, Index n, void* saved,
                                     const float* grad_y, const float* loss, const float* norm,
                                     const AdamStep* step, int threads) {
  return guarded([&] {
    if (!std::isfinite(*loss) || !std::isfinite(*norm) || !all_finite(x, n * layer->d) ||
        !all_finite(grad_y, n * layer->k))
      return;
    const float p = *norm > step->allowance ? static_cast<float>(step->penalty) : 0;
    const Targets targets{{layer->hidden_weight, step->states[0], step->settings},
                          {layer->hidden_bias, step->states[1], step->settings},
                          {layer->output_weight, step->states[2], step->settings},
                          {layer->output_bias, step->states[3], step->settings}};
    WeightBackward(*layer, {x, grad_y, {saved, layer->m}, n}, &p, targets, threads).run();
    for (const AdamState& state : step->states)
      if (state.step) *state.step += 1;
  });
}

PATHNET_EXPORT int pathnet_path_norm(const Layer* layer, float* norm, int threads) {
  return guarded([&] { *norm = path_norm(*layer, threads); });
}

PATHNET_EXPORT int pathnet_path_norm_backward(const Layer* layer, const float* grad_norm,
                                              const Gradients* out, int accumulate, int threads) {
  if (!accumulate) prefer_huge_pages(out->hidden_weight, layer->m * layer->d);
  return guarded([&] { path_norm_backward(*layer, *grad_norm, *out, accumulate, threads); });
}

PATHNET_EXPORT int pathnet_prox(const Layer* layer, double step, int threads) {
  return guarded([&] { prox_all(*layer, step, threads); });
}
