// The C interface of the CPU library. Callers have checked shapes: n, d, m >= 1, k = 1 on the mask
// route, and 1 <= k <= kMostOutputs on the dense one. Each kernel returns a Status.
#pragma once

#include "../abi.h"

using namespace pathnet;

PATHNET_EXPORT int pathnet_abi_version();

// The widest build that this CPU runs: 0 portable, 1 AVX2, 2 AVX-512.
PATHNET_EXPORT int pathnet_instruction_level();

// Until it has been called, `threads` must be 1 in every kernel.
PATHNET_EXPORT int pathnet_use_threads(ParallelFor pool);

// The sizes that this build fixes, by what they divide. With the CacheBlocks they are all the
// places at which a kernel changes its path. Each list ends at its first zero.
struct BlockSizes {
  Index samples[24], inputs[24], neurons[24], outputs[24];
  Index lists[24];  // both the samples and the neurons, on the sparse route
  Index pair_rows[24], pair_terms[24], pair_outputs[24];  // of a PairSum
};

PATHNET_EXPORT int pathnet_block_sizes(BlockSizes* sizes);

// `saved` and `norm` may be null.
PATHNET_EXPORT int pathnet_forward(const RouteSpec* spec, const Parameters* weights, const float* x,
                                   Index n, float* saved, float* y, float* norm, int threads);

// `grad_norm` and `grad_x` may be null.
PATHNET_EXPORT int pathnet_backward(const RouteSpec* spec, const Parameters* weights,
                                    const float* x, Index n, float* saved, const float* grad_y,
                                    const float* grad_norm, float* grad_x, const Gradients* out,
                                    int threads);

// The same, with an optimiser's step in place of storing. It changes no weight unless the loss,
// the norm, x and grad_y are all finite.
PATHNET_EXPORT int pathnet_step(const RouteSpec* spec, const Parameters* weights, const float* x,
                                Index n, float* saved, const float* grad_y, const float* grad_norm,
                                float* grad_x, const Step* step, const float* loss,
                                const float* norm, int threads);

// `saved` has room for `capacity` pairs. `activity` and `grad_activity` may be null.
PATHNET_EXPORT int pathnet_sparse_forward(const RouteSpec* spec, const Parameters* weights,
                                          const float* x, Index n, const Dropout* dropout,
                                          void* saved, Index capacity, float* y, float* activity,
                                          int threads);

// `grad_y` already includes the output scale. It leaves the output bias's gradient to the caller.
PATHNET_EXPORT int pathnet_sparse_backward(const RouteSpec* spec, const Parameters* weights,
                                           const float* x, Index n, const Dropout* dropout,
                                           void* saved, Index capacity, const float* grad_y,
                                           const float* grad_activity, float* grad_x,
                                           const Gradients* out, int threads);

PATHNET_EXPORT int pathnet_run_steps(const RouteSpec* spec, const Parameters* weights,
                                     const Step* step, const StepRun* run, int threads);

// No size is zero.
PATHNET_EXPORT int pathnet_pair_sum(const PairSum* sum, int threads);

PATHNET_EXPORT int pathnet_path_norm(const Layer* layer, float* norm, int threads);

PATHNET_EXPORT int pathnet_path_norm_backward(const Layer* layer, const float* grad_norm,
                                              const Gradients* out, int accumulate, int threads);

PATHNET_EXPORT int pathnet_prox(const Layer* layer, double step, int threads);
