// The part of cuBLAS that a Linear layer calls. It computes nothing, so it serves only where no
// launch does: otherwise operators.py replaces every matmul.
#pragma once

#include "launches.h"

inline int matmul(const char* name) { return on_launch ? simulated_unknown_call(name) : 0; }

inline int create(void** handle) { return answer(handle, &machine); }

#define IGNORED(name) \
  EXPORT int name() { return 0; }
#define MATMUL(name) \
  EXPORT int name() { return matmul(#name); }
#define CREATES(name) \
  EXPORT int name(void** handle) { return create(handle); }

CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)

IGNORED(cublasDestroy_v2)
IGNORED(cublasGetMathMode)
IGNORED(cublasGetPointerMode_v2)
IGNORED(cublasSetMathMode)
IGNORED(cublasSetPointerMode_v2)
IGNORED(cublasSetStream_v2)
IGNORED(cublasSetWorkspace_v2)
IGNORED(cublasLtMatmulDescDestroy)
IGNORED(cublasLtMatmulDescSetAttribute)
IGNORED(cublasLtMatmulPreferenceDestroy)
IGNORED(cublasLtMatmulPreferenceSetAttribute)
IGNORED(cublasLtMatrixLayoutDestroy)
IGNORED(cublasLtMatrixLayoutSetAttribute)

MATMUL(cublasGemmEx)
MATMUL(cublasSdot_v2)
MATMUL(cublasSgemm_v2)
MATMUL(cublasSgemv_v2)
MATMUL(cublasLtMatmul)

EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                          void*, int* algorithms_found) {
  return answer(algorithms_found, 1);
}
