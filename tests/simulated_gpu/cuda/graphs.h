// Graph capture and replay. A graph replays its nodes in the order in which it captured them.
#pragma once

#include "streams.h"

inline Graph* graph_of(void* handle) { return static_cast<Graph*>(handle); }

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, caller.capture_mode);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Lock lock;
  Stream* stream = stream_of(handle);
  if (stream->capture || stream == &machine.gpus[stream->device].default_stream)
    return refuse(cudaErrorIllegalState, "only an idle side stream can begin a capture");
  const unsigned long long id = ++machine.counts.captures;
  stream->capture = new Graph{id, mode, std::this_thread::get_id(), stream, {stream}};
  machine.captures.insert(stream->capture);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* out) {
  Lock lock;
  Stream* stream = stream_of(handle);
  Graph* graph = stream->capture;
  *out = nullptr;
  if (!graph || graph->origin != stream)
    return refuse(cudaErrorStreamCaptureUnmatched, "the capture was not initiated in this stream");
  bool joined = true;
  for (const Stream* member : graph->members)
    joined &= time_of(stream->captured, member) == time_of(member->captured, member);
  for (Stream* member : graph->members) {
    member->capture = nullptr;
    member->captured.clear();
  }
  machine.captures.erase(graph);
  if (graph->invalidated || (machine.captures_fail && !graph->nodes.empty()))
    return failed_earlier();
  if (!joined) return refuse(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work");
  *out = reinterpret_cast<cudaGraph_t>(graph);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  const Graph* graph = stream_of(handle)->capture;
  if (!graph) return answer(status, cudaStreamCaptureStatusNone);
  return answer(status, graph->invalidated ? cudaStreamCaptureStatusInvalidated
                                           : cudaStreamCaptureStatusActive);
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* out,
                                            const cudaGraphNode_t** dependencies,
                                            const cudaGraphEdgeData** edges, size_t* count) {
  Graph* graph = stream_of(handle)->capture;
  answer(id, graph ? graph->id : 0);
  answer(out, reinterpret_cast<cudaGraph_t>(graph));
  answer(dependencies, nullptr);
  answer(edges, nullptr);
  answer(count, 0);
  return cudaStreamIsCapturing(handle, status);
}

EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return answer(count, graph_of(graph)->nodes.size());
}

EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph,
                                                 unsigned long long) {
  return answer(out, reinterpret_cast<cudaGraphExec_t>(graph));
}

// A graph stays allocated, so that an event from its capture never names a later one.
EXPORT cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
EXPORT cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return check_safe(__func__); }

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  Stream* stream = stream_of(handle);
  {
    Lock lock;
    if (stream->capture) return not_permitted(stream->capture, __func__);
    ++machine.counts.replays;
  }
  for (const Work& node : graph_of(graph)->nodes)
    if (const cudaError_t error = run(stream, node)) return error;
  return cudaSuccess;
}
