// Devices, their properties, and each thread's current one.
#pragma once

#include <dlfcn.h>

#include "machine.h"

constexpr int kCudaVersion = 13000;
constexpr size_t kMemoryBytes = size_t{80} << 30;

struct Model {
  int multiprocessors, shared_bytes;
};

inline Model model_of(int architecture) {
  switch (architecture) {
    case 75:
      return {40, 65536};  // T4
    case 80:
      return {108, 166912};  // A100
    case 86:
      return {82, 101376};  // RTX 3090
    case 89:
      return {128, 101376};  // RTX 4090
    case 90:
      return {132, 232448};  // H100
    case 100:
      return {148, 232448};  // B200
    default:
      return {170, 101376};  // RTX 5090
  }
}

// Most calls of the runtime make the device's context current as a side effect.
inline void use_context() { caller.has_context = machine.gpus[caller.device].has_context = true; }

inline cudaError_t check_device(int device) {
  if (device >= 0 && device < static_cast<int>(machine.gpus.size())) return cudaSuccess;
  return refuse(cudaErrorInvalidDevice, "invalid device ordinal");
}

inline cudaError_t check_context() {
  if (caller.has_context) return cudaSuccess;
  return refuse(cudaErrorDeviceUninitialized, "invalid device context: this thread has none");
}

template <class T, class Value>
cudaError_t answer(T* out, Value value) {
  if (out) *out = static_cast<T>(value);
  return cudaSuccess;
}

EXPORT cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, kCudaVersion); }
EXPORT cudaError_t cudaGetDeviceCount(int* count) { return answer(count, machine.gpus.size()); }
EXPORT cudaError_t cudaGetDevice(int* device) { return answer(device, caller.device); }
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

EXPORT cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t error = check_device(device)) return error;
  caller.device = device;
  use_context();
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  if (const cudaError_t error = check_device(device)) return error;
  const int architecture = machine.gpus[device].architecture;
  const Model model = model_of(architecture);
  *out = {};
  std::snprintf(out->name, sizeof out->name, "Simulated sm_%d", architecture);
  out->major = architecture / 10;
  out->minor = architecture % 10;
  out->multiProcessorCount = model.multiprocessors;
  out->totalGlobalMem = kMemoryBytes;
  out->l2CacheSize = 50 << 20;
  out->sharedMemPerBlock = 48 << 10;
  out->sharedMemPerBlockOptin = model.shared_bytes;
  out->sharedMemPerMultiprocessor = model.shared_bytes + 1024;
  out->regsPerBlock = out->regsPerMultiprocessor = 65536;
  out->warpSize = 32;
  out->maxThreadsPerBlock = out->maxThreadsDim[0] = out->maxThreadsDim[1] = 1024;
  out->maxThreadsDim[2] = 64;
  out->maxThreadsPerMultiProcessor = 2048;
  out->maxBlocksPerMultiProcessor = 32;
  out->maxGridSize[0] = INT32_MAX;
  out->maxGridSize[1] = out->maxGridSize[2] = 65535;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp gpu;
  if (const cudaError_t error = cudaGetDeviceProperties(&gpu, device)) return error;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return answer(value, gpu.major);
    case cudaDevAttrComputeCapabilityMinor:
      return answer(value, gpu.minor);
    case cudaDevAttrMultiProcessorCount:
      return answer(value, gpu.multiProcessorCount);
    case cudaDevAttrMaxRegistersPerBlock:
      return answer(value, gpu.regsPerBlock);
    case cudaDevAttrWarpSize:
      return answer(value, gpu.warpSize);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return answer(value, gpu.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return answer(value, gpu.sharedMemPerMultiprocessor);
    default:
      return answer(value, 0);  // a clock rate, or a feature that this GPU lacks
  }
}

// PyTorch reaches the driver's functions through this one.
EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long,
                                                    cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  return answer(result,
                *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

// PyTorch adds the driver's log to its error messages. This one's stays empty.
EXPORT CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) {
  return CUDA_SUCCESS;
}

EXPORT CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

// A device's primary context is its `Gpu`.

EXPORT CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
EXPORT CUresult cuDriverGetVersion(int* version) {
  return from_driver(cudaDriverGetVersion(version));
}
EXPORT CUresult cuDeviceGetCount(int* count) { return from_driver(cudaGetDeviceCount(count)); }
EXPORT CUresult cuDeviceGet(CUdevice* out, int device) { return from_driver(answer(out, device)); }
EXPORT CUresult cuCtxGetDevice(CUdevice* device) { return from_driver(cudaGetDevice(device)); }

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return from_driver(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device));
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  machine.gpus[device].has_context = true;
  *context = reinterpret_cast<CUcontext>(&machine.gpus[device]);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = machine.gpus[device].has_context;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
  *context =
      caller.has_context ? reinterpret_cast<CUcontext>(&machine.gpus[caller.device]) : nullptr;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
  caller.has_context = context != nullptr;
  if (context) caller.device = reinterpret_cast<Gpu*>(context)->default_stream.device;
  return CUDA_SUCCESS;
}
