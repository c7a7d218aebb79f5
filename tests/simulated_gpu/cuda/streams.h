// Streams and events. Work runs as soon as it is queued, and vector clocks record which of it a
// real GPU would have finished by then. memory.h uses them to find races.
#pragma once

#include <chrono>

#include "devices.h"

struct Event {
  Clock clock;
  Graph* capture = nullptr;
  std::chrono::steady_clock::time_point time;
};

inline Stream* stream_of(cudaStream_t handle, int device = caller.device) {
  const bool is_default = handle == nullptr || handle == cudaStreamLegacy;
  return is_default ? &machine.gpus[device].default_stream : reinterpret_cast<Stream*>(handle);
}

inline cudaError_t invalidate(Graph* graph, cudaError_t error, const std::string& why) {
  graph->invalidated = true;
  return refuse(error, why);
}

inline cudaError_t not_permitted(Graph* graph, const char* call) {
  return invalidate(graph, cudaErrorStreamCaptureUnsupported,
                    std::string("operation not permitted when stream is capturing: ") + call);
}

inline cudaError_t failed_earlier() {
  return refuse(cudaErrorStreamCaptureInvalidated,
                "operation failed due to a previous error during capture");
}

// For the calls that CUDA's manual terms potentially unsafe, under
// cudaThreadExchangeStreamCaptureMode.
inline cudaError_t check_safe(const char* call) {
  Lock lock;
  if (caller.capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (Graph* graph : machine.captures) {
    const bool own = graph->thread == std::this_thread::get_id();
    const bool both_global = graph->mode == cudaStreamCaptureModeGlobal &&
                             caller.capture_mode == cudaStreamCaptureModeGlobal;
    if (own ? graph->mode != cudaStreamCaptureModeRelaxed : both_global)
      return not_permitted(graph, call);
  }
  return cudaSuccess;
}

inline cudaError_t run(Stream* stream, const Work& work) {
  {
    Lock lock;
    merge(stream->clock, machine.host);
    ++stream->clock[stream];
  }
  return work(stream);
}

// Runs the work, or adds it to the graph that the stream is capturing.
inline cudaError_t enqueue(Stream* stream, const Work& work) {
  if (!stream->capture) return run(stream, work);
  Lock lock;
  if (stream->capture->invalidated) return failed_earlier();
  stream->capture->nodes.push_back(work);
  ++stream->captured[stream];
  return cudaSuccess;
}

// The host learns that some work has finished, by waiting for it or by asking.
inline cudaError_t observe(const char* call, const Clock& clock, Graph* capture) {
  Lock lock;
  use_context();
  if (machine.captures.count(capture)) return not_permitted(capture, call);
  if (const cudaError_t error = check_safe(call)) return error;
  merge(machine.host, clock);
  return cudaSuccess;
}

inline cudaError_t wait_for(const char* call, const Clock& clock, Graph* capture) {
  Lock lock;
  ++machine.counts.waits;
  return observe(call, clock, capture);
}

inline cudaError_t observe_device(const char* call, int device) {
  Lock lock;
  const Gpu& gpu = machine.gpus[device];
  for (const Stream* stream : gpu.side_streams)
    if (stream->capture) return not_permitted(stream->capture, call);
  for (const Stream* stream : gpu.side_streams) merge(machine.host, stream->clock);
  merge(machine.host, gpu.default_stream.clock);
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  use_context();
  ++machine.counts.waits;
  return observe_device(__func__, caller.device);
}

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int) {
  if (flags != cudaStreamNonBlocking)  // as all of PyTorch's are
    return static_cast<cudaError_t>(simulated_unknown_call("a stream that blocks the default one"));
  Lock lock;
  use_context();
  auto& streams = machine.gpus[caller.device].side_streams;
  *handle = reinterpret_cast<cudaStream_t>(streams.emplace_back(new Stream{caller.device}));
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t, int* out) { return answer(out, 0); }

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return wait_for(__func__, stream_of(handle)->clock, stream_of(handle)->capture);
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return observe(__func__, stream_of(handle)->clock, stream_of(handle)->capture);
}

inline Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  *handle = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* handle) {
  return cudaEventCreateWithFlags(handle, 0);
}

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete &event_of(handle);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Lock lock;
  const Stream* stream = stream_of(handle);
  event_of(event) = {stream->capture ? stream->captured : stream->clock, stream->capture,
                     std::chrono::steady_clock::now()};
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return cudaEventRecord(event, handle);
}

inline Clock finished_by(const Event& event) { return event.capture ? Clock{} : event.clock; }

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait_for(__func__, finished_by(event_of(event)), event_of(event).capture);
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  return observe(__func__, finished_by(event_of(event)), event_of(event).capture);
}

// This is the host's time. The simulation knows nothing of a GPU's.
EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto elapsed = event_of(end).time - event_of(start).time;
  return answer(milliseconds, std::chrono::duration<float, std::milli>(elapsed).count());
}

// A stream that waits for a captured event joins that capture.
EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t awaited, unsigned) {
  Lock lock;
  Stream* stream = stream_of(handle);
  const Event& event = event_of(awaited);
  Graph* graph = machine.captures.count(event.capture) ? event.capture : nullptr;
  if (stream->capture && stream->capture != graph)
    return invalidate(stream->capture, cudaErrorStreamCaptureIsolation,
                      "dependency created on uncaptured work in another stream");
  if (!graph) {
    merge(stream->clock, finished_by(event));
    return cudaSuccess;
  }
  if (stream == &machine.gpus[stream->device].default_stream)
    return invalidate(graph, cudaErrorStreamCaptureImplicit,
                      "operation would make the legacy stream depend on a capturing stream");
  stream->capture = graph;
  graph->members.insert(stream);
  merge(stream->captured, event.clock);
  return cudaSuccess;
}
