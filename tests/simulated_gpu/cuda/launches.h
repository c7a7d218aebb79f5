// Loading and launching kernels. Python decides what each launch computes.
#pragma once

#include <unordered_map>

#include "memory.h"

// runtime.py has the same fields.
struct Launch {
  const void* function;
  const char* name;  // mangled, for a kernel that nvcc compiled, and null for Triton's
  int device;
  cudaStream_t stream;
  unsigned blocks, threads, shared_bytes;
  void** parameters;
};

// With none, every launch succeeds and does nothing.
inline cudaError_t (*on_launch)(const Launch*) = nullptr;

inline cudaError_t launch(const void* function, const char* name, dim3 grid, dim3 block,
                          size_t shared_bytes, cudaStream_t handle, void** parameters) {
  if (stream_of(handle)->device != caller.device)
    return refuse(cudaErrorInvalidResourceHandle,
                  "invalid resource handle: the stream belongs to another device");
  const unsigned threads = block.x * block.y * block.z;
  const bool fits = grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535 && threads <= 1024;
  if (!grid.x || !grid.y || !grid.z || !threads || !fits)
    return refuse(cudaErrorInvalidConfiguration, "invalid configuration argument");
  if (!on_launch) return enqueue(stream_of(handle), [](Stream*) { return cudaSuccess; });
  const Launch call{function,
                    name,
                    caller.device,
                    handle,
                    grid.x * grid.y * grid.z,
                    threads,
                    static_cast<unsigned>(shared_bytes),
                    parameters};
  return on_launch(&call);
}

// Triton's kernels come through the driver. A module is its one function, and belongs to a device.

struct Module {
  int device;
};

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void*) {
  if (const cudaError_t error = check_context()) return from_driver(error);
  *module = reinterpret_cast<CUmodule>(new Module{caller.device});
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

// triton_kernels.py fills in the counts of registers and spills.
EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
EXPORT CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
EXPORT CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function,
                                 void** parameters, void**) {
  if (const cudaError_t error = check_context()) return from_driver(error);
  if (reinterpret_cast<Module*>(function)->device != caller.device)
    return from_driver(refuse(cudaErrorInvalidResourceHandle,
                              "invalid resource handle: the kernel was loaded on another device"));
  const dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
  const dim3 block(config->blockDimX, config->blockDimY, config->blockDimZ);
  return from_driver(
      launch(function, nullptr, grid, block, config->sharedMemBytes, config->hStream, parameters));
}

// nvcc's kernels come through the runtime, by the calls that it generates for `<<<...>>>`.

inline auto& kernel_names = *new std::unordered_map<const void*, const char*>;

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

inline thread_local Configuration pushed;

EXPORT void** __cudaRegisterFatBinary(void*) { return new void*; }
EXPORT void __cudaRegisterFatBinaryEnd() {}
EXPORT void __cudaUnregisterFatBinary() {}
EXPORT void __cudaRegisterVar() {}

EXPORT void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  Lock lock;
  kernel_names[function] = name;
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                            cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                              cudaStream_t* stream) {
  std::tie(*grid, *block, *shared_bytes, *stream) =
      std::tie(pushed.grid, pushed.block, pushed.shared_bytes, pushed.stream);
  return cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return answer(kernel, function);
}

inline const char* name_of(const void* function) {
  Lock lock;
  const auto found = kernel_names.find(function);
  return found == kernel_names.end() ? "a kernel that was never registered" : found->second;
}

EXPORT cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** parameters,
                                    size_t shared_bytes, cudaStream_t stream) {
  use_context();
  return launch(function, name_of(function), grid, block, shared_bytes, stream, parameters);
}

EXPORT cudaError_t __cudaLaunchKernel(const void* function, dim3 grid, dim3 block,
                                      void** parameters, size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(function, grid, block, parameters, shared_bytes, stream);
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  return answer(&attributes->maxThreadsPerBlock, 1024);
}
