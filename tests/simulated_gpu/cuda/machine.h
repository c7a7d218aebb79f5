// The state of the simulated machine, and how a call reports an error.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#define EXPORT extern "C"

struct Stream;

// A vector clock: for each stream, how many of its operations are known to have finished.
using Clock = std::map<const Stream*, long>;

inline long time_of(const Clock& clock, const Stream* stream) {
  const auto found = clock.find(stream);
  return found == clock.end() ? 0 : found->second;
}

inline void merge(Clock& into, const Clock& other) {
  for (const auto& [stream, time] : other) into[stream] = std::max(into[stream], time);
}

using Work = std::function<cudaError_t(Stream*)>;

struct Graph {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  Stream* origin;
  std::set<Stream*> members;
  std::vector<Work> nodes;
  bool invalidated = false;
};

struct Stream {
  int device;
  Clock clock;
  Graph* capture = nullptr;
  Clock captured;  // orders the nodes of `capture`, none of which has run
};

struct Gpu {
  int architecture;  // 90 for sm_90
  Stream default_stream;
  std::vector<Stream*> side_streams;
  bool has_context = false;
};

// runtime.py has the same fields.
struct Counts {
  long captures, replays, waits, copies;
};

struct Machine {
  Machine() {
    char* rest = std::getenv("SIMULATED_GPU_ARCHITECTURES");
    while (rest && *rest) {
      const int architecture = std::strtol(rest, &rest, 10), device = gpus.size();
      gpus.push_back({architecture, Stream{device}});
    }
  }

  std::recursive_mutex mutex;  // never held while Python runs
  std::deque<Gpu> gpus;
  Clock host;
  std::set<Graph*> captures;
  std::deque<std::string> faults;
  Counts counts = {};
  bool captures_fail = false;
};

// It is never destroyed, since PyTorch calls CUDA while the process exits.
inline Machine& machine = *new Machine;

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(machine.mutex) {}
};

struct ThreadState {
  int device = 0;
  bool has_context = false;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  cudaError_t last_error = cudaSuccess;
  char explanation[2000] = "";
};

inline thread_local ThreadState caller;

// An error that CUDA reports too, and that a program may handle.
inline cudaError_t refuse(cudaError_t error, const std::string& why) {
  std::snprintf(caller.explanation, sizeof caller.explanation, "%s", why.c_str());
  return caller.last_error = error;
}

// An error after which a real GPU's results are undefined. It counts even if the program goes on.
inline cudaError_t fault(cudaError_t error, const std::string& why) {
  Lock lock;
  machine.faults.push_back(why);
  std::fprintf(stderr, "simulated GPU: %s\n", why.c_str());
  return refuse(error, why);
}

// build.py points every function of CUDA that is not defined here at this one.
EXPORT int simulated_unknown_call(const char* name) {
  return fault(cudaErrorNotSupported, std::string("unknown call: ") + name + " is not simulated");
}

EXPORT cudaError_t cudaPeekAtLastError() { return caller.last_error; }

EXPORT cudaError_t cudaGetLastError() {
  const cudaError_t error = caller.last_error;
  caller.last_error = cudaSuccess;
  return error;
}

EXPORT const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }
EXPORT const char* cudaGetErrorString(cudaError_t) { return caller.explanation; }

EXPORT CUresult cuGetErrorString(CUresult, const char** text) {
  *text = caller.explanation;
  return CUDA_SUCCESS;
}

// The driver's errors have the runtime's numbers, but are not kept for cudaGetLastError.
inline CUresult from_driver(cudaError_t error) {
  if (error) caller.last_error = cudaSuccess;
  return static_cast<CUresult>(error);
}
