// The functions of exports.h.
#include "centred.h"
#include "exports.h"
#include "neurons.h"
#include "primitives/cpuid.h"
#include "route.h"
#include "sparse/passes.h"
#include "streamed/pair_sum.h"
#include "stretch/run_steps.h"

namespace {

template <class Body>
Status guarded(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

}  // namespace

PATHNET_EXPORT int pathnet_abi_version() { return kAbiVersion; }

PATHNET_EXPORT int pathnet_instruction_level() { return instruction_level(); }

PATHNET_EXPORT int pathnet_use_threads(ParallelFor pool) {
  parallel_for = pool;
  return kDone;
}

PATHNET_EXPORT int pathnet_block_sizes(BlockSizes* sizes) {
  using namespace mask;
  *sizes = {{kLanes, kWord, kPanel, kSmallGroup, kLargeGroup, kTileRows, kLookUpRows,
             table_terms(kSmallGroup), table_terms(kLargeGroup), kSpanGroups * kSmallGroup,
             kSpanGroups * kLargeGroup, kRowsForLargeGroups, kListTerms, dense::kShortSum,
             sparse::kListBlock},
            {kLanes, kSlice, kTileRows, kShortRow, kPanel, kListTerms, kListColumns, kMostRows,
             sparse::kColumns},
            {kLanes, kWord, kPanel, kSmallGroup, kLargeGroup, kTileRows, kLookUpRows,
             table_terms(kSmallGroup), table_terms(kLargeGroup), kSpanGroups * kSmallGroup,
             kSpanGroups * kLargeGroup, kRowsForLargeGroups, kListTerms, kListColumns,
             kForwardNeurons, kNeuronsPerPacking, kNeuronBlock, sparse::kListBlock},
            {kLanes, kTileRows, kPanel, kMostOutputs, sparse::kColumns},
            {sparse::kShortList, sparse::kBandRows, sparse::kMostLists},
            {kLanes / 2, kLanes, streamed::Pass<double>::kRows, streamed::Pass<float>::kRows},
            {streamed::kMostChains, kTileRows, streamed::kBlockTerms, streamed::kSpanTerms},
            {kTileRows}};
  return kDone;
}

PATHNET_EXPORT int pathnet_forward(const RouteSpec* spec, const Parameters* weights, const float* x,
                                   Index n, float* saved, float* y, float* norm, int threads) {
  if (spec->route == kDense) prefer_huge_pages(saved, n * spec->m);
  const Call call(*spec, *weights, x, n, saved, threads);
  return guarded([&] {
    return on_route(spec->route, [&](auto chosen) { return chosen.forward(call, y, norm); });
  });
}

PATHNET_EXPORT int pathnet_backward(const RouteSpec* spec, const Parameters* weights,
                                    const float* x, Index n, float* saved, const float* grad_y,
                                    const float* grad_norm, float* grad_x, const Gradients* out,
                                    int threads) {
  const Call call(*spec, *weights, x, n, saved, threads);
  const ConstBlock g = matrix_at(grad_y, n, spec->k);
  prefer_huge_pages(out->hidden_weight, spec->m * spec->d);
  return guarded([&] {
    return on_route(spec->route, [&](auto chosen) {
      chosen.backward_to_input(call, g, grad_x);
      return chosen.backward_to_weights(call, g,
                                        storing(call.layer, *out, grad_norm ? *grad_norm : 0));
    });
  });
}

PATHNET_EXPORT int pathnet_step(const RouteSpec* spec, const Parameters* weights, const float* x,
                                Index n, float* saved, const float* grad_y, const float* grad_norm,
                                float* grad_x, const Step* step, const float* loss,
                                const float* norm, int threads) {
  const Call call(*spec, *weights, x, n, saved, threads);
  const ConstBlock g = matrix_at(grad_y, n, spec->k);
  return guarded([&] {
    return on_route(spec->route, [&](auto chosen) {
      chosen.backward_to_input(call, g, grad_x);
      if (!is_finite(*loss) || !is_finite(*norm) || !all_finite(call.x.data, n * spec->d) ||
          !all_finite(g.data, n * spec->k)) {
        ++*step->skipped;
        return kDone;
      }
      const Status status =
          step->centre ? step_with_centre(chosen, call, g, *step, *grad_norm)
          : step->kind == kAdam
              ? chosen.backward_to_weights(call, g, stepping<Adam>(call.layer, *step, *grad_norm))
              : chosen.backward_to_weights(call, g, stepping<Sgd>(call.layer, *step, *grad_norm));
      count_step(*step);
      return status;
    });
  });
}

PATHNET_EXPORT int pathnet_sparse_forward(const RouteSpec* spec, const Parameters* weights,
                                          const float* x, Index n, const Dropout* dropout,
                                          void* saved, Index capacity, float* y, float* activity,
                                          int threads) {
  const Call call(*spec, *weights, x, n, nullptr, threads);
  const sparse::Lists lists = sparse::saved_lists(saved, spec->m, capacity);
  return guarded([&] { return sparse::forward(call, *dropout, lists, capacity, y, activity); });
}

PATHNET_EXPORT int pathnet_sparse_backward(const RouteSpec* spec, const Parameters* weights,
                                           const float* x, Index n, const Dropout* dropout,
                                           void* saved, Index capacity, const float* grad_y,
                                           const float* grad_activity, float* grad_x,
                                           const Gradients* out, int threads) {
  const Call call(*spec, *weights, x, n, nullptr, threads);
  const sparse::Lists lists = sparse::saved_lists(saved, spec->m, capacity);
  return guarded([&] {
    return sparse::backward(call, *dropout, lists, matrix_at(grad_y, n, spec->k),
                            bounded(grad_activity, spec->m), grad_x, *out);
  });
}

PATHNET_EXPORT int pathnet_run_steps(const RouteSpec* spec, const Parameters* weights,
                                     const Step* step, const StepRun* run, int threads) {
  return guarded([&] {
    return on_route(spec->route, [&](auto chosen) {
      using Chosen = decltype(chosen);
      const auto loop = step->centre          ? run_steps<Chosen, Store>
                        : step->kind == kAdam ? run_steps<Chosen, Adam>
                                              : run_steps<Chosen, Sgd>;
      loop(*spec, *weights, *step, *run, threads);
      return kDone;
    });
  });
}

PATHNET_EXPORT int pathnet_pair_sum(const PairSum* sum, int threads) {
  return guarded([&] {
    if (sum->element_size == sizeof(double))
      streamed::Pass<double>(*sum, threads).run();
    else
      streamed::Pass<float>(*sum, threads).run();
    return kDone;
  });
}

PATHNET_EXPORT int pathnet_path_norm(const Layer* layer, float* norm, int threads) {
  return guarded([&] {
    *norm = path_norm(*layer, threads);
    return kDone;
  });
}

PATHNET_EXPORT int pathnet_path_norm_backward(const Layer* layer, const float* grad_norm,
                                              const Gradients* out, int accumulate, int threads) {
  if (!accumulate) prefer_huge_pages(out->hidden_weight, layer->m * layer->d);
  return guarded([&] {
    path_norm_backward(*layer, *grad_norm, *out, accumulate, threads);
    return kDone;
  });
}

PATHNET_EXPORT int pathnet_prox(const Layer* layer, double step, int threads) {
  return guarded([&] {
    prox_all(*layer, step, threads);
    return kDone;
  });
}
