// The C interface of the CUDA library: the kernels of ../neuron, one warp to a neuron.
//
// Each function launches on `stream` of `device`, never synchronises, and returns a cudaError_t.
#include <cuda_runtime.h>

#include "../neuron/prox.h"
#include "../neuron/prox_l2.h"

using namespace pathnet;

namespace {

constexpr int kWarpSize = 32;
constexpr int kWarpsPerBlock = 8;
constexpr int kBlockSize = kWarpSize * kWarpsPerBlock;

struct DeviceWarp {
  template <class F>
  PATHNET_BODY void for_each(Index count, F f) const {
#pragma unroll 4
    for (Index i = threadIdx.x % kWarpSize; i < count; i += kWarpSize) f(i);
  }

  // A butterfly adds the same pairs in every lane, so all lanes take the same branches after it.
  template <class T, class F>
  PATHNET_BODY T sum(Index count, F f) const {
    T total = 0;
    for_each(count, [&](Index i) { total += f(i); });
    for (int offset = kWarpSize / 2; offset > 0; offset /= 2)
      total += __shfl_xor_sync(0xffffffff, total, offset);
    return total;
  }

  PATHNET_BODY void sync() const { __syncwarp(); }
};

__device__ Index own_neuron() {
  return Index{blockIdx.x} * kWarpsPerBlock + threadIdx.x / kWarpSize;
}

__global__ void __launch_bounds__(kBlockSize) masses_kernel(Layer layer, float* masses) {
  const Index index = own_neuron();
  if (index < layer.m) put_mass(DeviceWarp{}, layer, index, masses);
}

__global__ void __launch_bounds__(kBlockSize)
    subgradient_kernel(Layer layer, const float* grad_norm, Gradients out, bool accumulate) {
  const Index index = own_neuron();
  if (index < layer.m) subgradient(DeviceWarp{}, layer, index, *grad_norm, out, accumulate);
}

__global__ void __launch_bounds__(kBlockSize) prox_kernel(Layer layer, double step) {
  const Index index = own_neuron();
  if (index < layer.m) prox_one_output(DeviceWarp{}, layer, index, step);
}

__global__ void __launch_bounds__(kBlockSize) prox_l2_kernel(Layer layer, double step) {
  const Index index = own_neuron();
  if (index < layer.m) prox_l2(DeviceWarp{}, layer, index, step);
}

// The caller has made `device` current in PyTorch; this library's own runtime follows it.
template <class Kernel, class... Arguments>
int launch(Kernel kernel, int device, cudaStream_t stream, const Layer& layer,
           Arguments... arguments) {
  if (const cudaError_t error = cudaSetDevice(device)) return error;
  const auto blocks = static_cast<unsigned>((layer.m + kWarpsPerBlock - 1) / kWarpsPerBlock);
  kernel<<<blocks, kBlockSize, 0, stream>>>(layer, arguments...);
  return cudaGetLastError();
}

}  // namespace

PATHNET_EXPORT int pathnet_abi_version() { return kAbiVersion; }

PATHNET_EXPORT const char* pathnet_error_text(int error) {
  return cudaGetErrorString(static_cast<cudaError_t>(error));
}

// Succeeds if the driver can run this build on `device`.
PATHNET_EXPORT int pathnet_probe(int device) {
  cudaFuncAttributes attributes;
  if (const cudaError_t error = cudaSetDevice(device)) return error;
  return cudaFuncGetAttributes(&attributes, masses_kernel);
}

PATHNET_EXPORT int pathnet_masses(const Layer* layer, float* masses, int device,
                                  cudaStream_t stream) {
  return launch(masses_kernel, device, stream, *layer, masses);
}

PATHNET_EXPORT int pathnet_path_norm_backward(const Layer* layer, const float* grad_norm,
                                              const Gradients* out, int accumulate, int device,
                                              cudaStream_t stream) {
  return launch(subgradient_kernel, device, stream, *layer, grad_norm, *out, accumulate != 0);
}

// Under the l1 norm, for one output only.
PATHNET_EXPORT int pathnet_prox(const Layer* layer, double step, int device, cudaStream_t stream) {
  return launch(layer->order == 2 ? prox_l2_kernel : prox_kernel, device, stream, *layer, step);
}
