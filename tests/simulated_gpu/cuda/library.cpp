// A stand-in for CUDA's runtime and driver, and the functions through which runtime.py steers it.
#include "blas.h"
#include "graphs.h"

using PythonWork = cudaError_t (*)(long work, Stream* stream);

static PythonWork run_python_work = nullptr;

EXPORT void simulated_set_callbacks(decltype(on_launch) launch, PythonWork work) {
  on_launch = launch;
  run_python_work = work;
}

EXPORT cudaError_t simulated_enqueue(int device, cudaStream_t handle, long work) {
  return enqueue(stream_of(handle, device),
                 [work](Stream* stream) { return run_python_work(work, stream); });
}

EXPORT bool simulated_is_capturing(int device, cudaStream_t handle) {
  return stream_of(handle, device)->capture != nullptr;
}

// A kernel can reach only its own GPU's memory.
EXPORT cudaError_t simulated_access(Stream* stream, const void* pointer, size_t bytes,
                                    bool writes) {
  Lock lock;
  const Allocation* allocation = allocation_of(pointer, bytes);
  if (allocation && allocation->device != stream->device)
    return fault(cudaErrorIllegalAddress,
                 "an illegal memory access was encountered: the memory is not on cuda:" +
                     std::to_string(stream->device));
  return note_access(stream, pointer, bytes, writes);
}

EXPORT cudaError_t simulated_refuse(const char* why) { return refuse(cudaErrorLaunchFailure, why); }
EXPORT cudaError_t simulated_fault(const char* why) { return fault(cudaErrorLaunchFailure, why); }

// The oldest fault that nobody has taken yet, or null.
EXPORT const char* simulated_take_fault() {
  static thread_local std::string taken;
  Lock lock;
  if (machine.faults.empty()) return nullptr;
  taken = machine.faults.front();
  machine.faults.pop_front();
  return taken.c_str();
}

EXPORT const Counts* simulated_counts() { return &machine.counts; }
EXPORT void simulated_make_captures_fail(bool fail) { machine.captures_fail = fail; }
