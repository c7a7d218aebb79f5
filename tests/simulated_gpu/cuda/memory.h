// Allocations, copies, and the check that two streams never race on the same bytes.
#pragma once

#include <sys/mman.h>

#include <tuple>

#include "streams.h"

// A GPU's address is its memory's address on the host plus this. So host code that follows a GPU's
// pointer crashes, as it would beside a real GPU.
constexpr uintptr_t kAddressOffset = uintptr_t{1} << 56;
constexpr int kPinned = -1;

struct Access {
  uintptr_t begin, end;
  bool writes;

  bool operator<(const Access& other) const {
    return std::tie(begin, end, writes) < std::tie(other.begin, other.end, other.writes);
  }

  bool conflicts_with(const Access& other) const {
    return (writes || other.writes) && begin < other.end && other.begin < end;
  }
};

struct Allocation {
  size_t bytes;
  int device;                                               // or kPinned
  std::map<const Stream*, std::map<Access, long>> history;  // when each was last made
};

inline auto& allocations = *new std::map<uintptr_t, Allocation>;

inline uintptr_t number(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
inline bool is_on_gpu(const void* pointer) { return number(pointer) >= kAddressOffset; }

inline void* on_host(const void* pointer) {
  return reinterpret_cast<void*>(number(pointer) % kAddressOffset);
}

inline Allocation* allocation_of(const void* pointer, size_t bytes = 1) {
  auto found = allocations.upper_bound(number(pointer));
  if (found == allocations.begin()) return nullptr;
  auto& [begin, allocation] = *--found;
  return number(pointer) + bytes <= begin + allocation.bytes ? &allocation : nullptr;
}

// Notes that the stream's latest operation uses these bytes of a GPU.
inline cudaError_t note_access(Stream* stream, const void* pointer, size_t bytes, bool writes) {
  Lock lock;
  Allocation* allocation = allocation_of(pointer, bytes);
  if (!allocation)
    return fault(cudaErrorIllegalAddress, "an illegal memory access was encountered");
  const Access access{number(pointer), number(pointer) + bytes, writes};
  for (auto& [other, accesses] : allocation->history) {
    if (other == stream) continue;
    if (time_of(machine.host, other) == time_of(other->clock, other)) accesses.clear();
    for (const auto& [earlier, time] : accesses)
      if (time > time_of(stream->clock, other) && access.conflicts_with(earlier))
        return fault(cudaErrorLaunchFailure, std::string("race between streams: one ") +
                                                 (writes ? "writes" : "reads") +
                                                 " memory without waiting for another's " +
                                                 (earlier.writes ? "write" : "read"));
  }
  allocation->history[stream][access] = time_of(stream->clock, stream);
  return cudaSuccess;
}

// Pages are committed only when they are first written.
inline cudaError_t allocate(const char* call, void** pointer, size_t bytes, int device) {
  Lock lock;
  use_context();
  if (const cudaError_t error = check_safe(call)) return error;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = bytes > kMemoryBytes
                    ? MAP_FAILED
                    : mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (pages == MAP_FAILED) return refuse(cudaErrorMemoryAllocation, "out of memory");
  const uintptr_t address = number(pages) + (device == kPinned ? 0 : kAddressOffset);
  allocations[address] = {bytes, device};
  return answer(pointer, reinterpret_cast<void*>(address));
}

inline cudaError_t release(const char* call, void* pointer) {
  Lock lock;
  use_context();
  if (!pointer) return cudaSuccess;
  if (const cudaError_t error = check_safe(call)) return error;
  const auto found = allocations.find(number(pointer));
  if (found == allocations.end()) return refuse(cudaErrorInvalidValue, "invalid argument");
  munmap(on_host(pointer), found->second.bytes + 1);
  allocations.erase(found);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(__func__, pointer, bytes, caller.device);
}

EXPORT cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(__func__, pointer, bytes, kPinned);
}

EXPORT cudaError_t cudaFree(void* pointer) { return release(__func__, pointer); }
EXPORT cudaError_t cudaFreeHost(void* pointer) { return release(__func__, pointer); }

EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock;
  *free = *total = kMemoryBytes;
  for (const auto& [address, allocation] : allocations)
    if (allocation.device == caller.device) *free -= std::min(*free, allocation.bytes);
  return cudaSuccess;
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  Lock lock;
  *out = {};
  const Allocation* allocation = allocation_of(pointer);
  if (!allocation) return answer(&out->type, cudaMemoryTypeUnregistered);
  out->devicePointer = const_cast<void*>(pointer);
  if (allocation->device == kPinned) return answer(&out->type, cudaMemoryTypeHost);
  out->device = allocation->device;
  return answer(&out->type, cudaMemoryTypeDevice);
}

// Triton's launcher asks this of each tensor that it is given.
EXPORT CUresult cuPointerGetAttribute(void* out, CUpointer_attribute, CUdeviceptr address) {
  Lock lock;
  if (const cudaError_t error = check_context()) return from_driver(error);
  if (!allocation_of(reinterpret_cast<void*>(address))) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(out) = address;
  return CUDA_SUCCESS;
}

EXPORT cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t handle) {
  {
    Lock lock;
    use_context();
    ++machine.counts.copies;
  }
  return enqueue(stream_of(handle), [=](Stream* stream) {
    cudaError_t error = cudaSuccess;
    if (bytes && is_on_gpu(from)) error = note_access(stream, from, bytes, false);
    if (bytes && is_on_gpu(to) && !error) error = note_access(stream, to, bytes, true);
    if (!error) std::memmove(on_host(to), on_host(from), bytes);
    return error;
  });
}

EXPORT cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                       cudaStream_t handle) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, handle);
}

EXPORT cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

EXPORT cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t handle) {
  return enqueue(stream_of(handle), [=](Stream* stream) {
    const cudaError_t error = bytes ? note_access(stream, to, bytes, true) : cudaSuccess;
    if (!error) std::memset(on_host(to), byte, bytes);
    return error;
  });
}
