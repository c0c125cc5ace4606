// Streams, events and graphs, with the documented rules of capture. Every stream is taken to be
// non-blocking, as torch's and safeq's are.
#include <chrono>
#include <cstdio>

#include "machine.h"

using namespace virtual_gpu;

struct CUevent_st {
  cudaStream_t stream = nullptr;
  uint64_t position = 0;
  unsigned long long capture = 0;
  std::shared_ptr<double> time = std::make_shared<double>();
};

struct CUgraph_st {
  std::shared_ptr<std::vector<Work>> nodes;
};
struct CUgraphExec_st : CUgraph_st {};

static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

namespace virtual_gpu {

cudaStream_t resolved(cudaStream_t s) { return uintptr_t(s) <= 2 ? machine().streams[current] : s; }

void drain(cudaStream_t s, uint64_t position) {
  while (s->done < position && !s->queue.empty()) {
    Work work = std::move(s->queue.front());
    s->queue.pop_front();
    try {
      work();
    } catch (const std::exception& error) {
      fprintf(stderr, "virtual GPU: a kernel failed: %s\n", error.what());
      machine().fault = std::string("a virtual kernel failed: ") + error.what();
    }
    ++s->done;
  }
}

// A fault is reported once, by the next wait, so that one failed test does not fail the rest.
static cudaError_t waited() {
  static std::string reported;
  if (open_operator()) open_operator()->waited = true;
  if (machine().fault == reported) return cudaSuccess;
  reported = machine().fault += " ";
  return fail(cudaErrorAssert);
}

void drain_device(int device) {
  for (size_t i = 0; i < machine().streams.size(); ++i)
    if (auto s = machine().streams[i]; s->device == device) drain(s, s->issued);
}

static cudaError_t refuse(Capture* capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture->invalid = true;
  return fail(error);
}

// The "potentially unsafe" calls of cudaThreadExchangeStreamCaptureMode's documentation.
cudaError_t fail_if_unsafe() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto [id, c] : machine().captures)
    if (c->thread == std::this_thread::get_id()
            ? c->mode != cudaStreamCaptureModeRelaxed
            : c->mode == cudaStreamCaptureModeGlobal && thread_mode == c->mode)
      return refuse(c);
  return cudaSuccess;
}

cudaError_t enqueue(cudaStream_t s, Work work) {
  Lock lock;
  s = resolved(s);
  if (Capture* capture = s->capture) {
    if (capture->invalid) return fail(cudaErrorStreamCaptureInvalidated);
    if (s != capture->origin) capture->unjoined.insert(s);
    if (work) capture->nodes->push_back(std::move(work));
  } else if (work) {
    s->queue.push_back(std::move(work));
    ++s->issued;
    if (s->queue.size() > 50000) drain(s, s->issued);
  }
  return cudaSuccess;
}

}  // namespace virtual_gpu

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int priority) {
  Lock lock;
  return machine().streams.push_back(*s = new CUstream_st{current, priority}), cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned flags) {
  return cudaStreamCreateWithPriority(s, flags, 0);
}
cudaError_t cudaStreamGetPriority(cudaStream_t s, int* priority) {
  return *priority = resolved(s)->priority, cudaSuccess;
}

// A query always finds the work done, or a loop that polls would never end.
cudaError_t cudaStreamQuery(cudaStream_t s) {
  Lock lock;
  s = resolved(s);
  if (s->capture) return refuse(s->capture);
  TRY(fail_if_unsafe());
  return drain(s, s->issued), waited();
}
cudaError_t cudaStreamSynchronize(cudaStream_t s) {
  return ++virtual_gpu_counts.waits, cudaStreamQuery(s);
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  for (auto [id, capture] : machine().captures)
    if (capture->origin->device == current) return refuse(capture);
  ++virtual_gpu_counts.waits;
  return drain_device(current), waited();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned) {
  return *e = new CUevent_st, cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* e) { return cudaEventCreateWithFlags(e, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t e) { return delete e, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) {
  Lock lock;
  e->stream = s = resolved(s);
  e->capture = s->capture ? s->capture->id : 0;
  TRY(enqueue(s, [time = e->time] {
    *time = std::chrono::steady_clock::now().time_since_epoch().count();
  }));
  return e->position = s->issued, cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned) {
  return cudaEventRecord(e, s);
}

cudaError_t cudaEventQuery(cudaEvent_t e) {
  Lock lock;
  if (machine().captures.count(e->capture))
    return refuse(machine().captures[e->capture], cudaErrorCapturedEvent);
  TRY(fail_if_unsafe());
  if (e->stream) drain(e->stream, e->position);
  return waited();
}
cudaError_t cudaEventSynchronize(cudaEvent_t e) {
  return ++virtual_gpu_counts.waits, cudaEventQuery(e);
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (start->stream->done < start->position || end->stream->done < end->position)
    return cudaErrorNotReady;
  return *ms = (*end->time - *start->time) / 1e6, cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned) {
  Lock lock;
  s = resolved(s);
  if (machine().captures.count(e->capture)) {
    Capture* capture = machine().captures[e->capture];
    if (s->capture && s->capture != capture) return refuse(capture, cudaErrorStreamCaptureMerge);
    if (s == resolved(0)) return refuse(capture, cudaErrorStreamCaptureImplicit);
    s->capture = capture;
    capture->unjoined.erase(e->stream);
    return enqueue(s, nullptr);
  }
  if (!e->stream) return cudaSuccess;
  if (s->capture) return refuse(s->capture, cudaErrorStreamCaptureIsolation);
  return enqueue(s, [other = e->stream, position = e->position] { drain(other, position); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode mode) {
  Lock lock;
  if (s != resolved(s)) return fail(cudaErrorStreamCaptureUnsupported);
  if (s->capture) return fail(cudaErrorIllegalState);
  s->capture = new Capture{++machine().last_capture, mode, s};
  return machine().captures[s->capture->id] = s->capture, cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t* graph) {
  Lock lock;
  if (!resolved(s)->capture) return fail(cudaErrorIllegalState);
  std::unique_ptr<Capture> capture(s->capture);
  for (auto other : machine().streams)
    if (other->capture == capture.get()) other->capture = nullptr;
  machine().captures.erase(capture->id);
  *graph = nullptr;
  if (capture->invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (!capture->unjoined.empty()) return fail(cudaErrorStreamCaptureUnjoined);
  return *graph = new CUgraph_st{capture->nodes}, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  Capture* capture = resolved(s)->capture;
  *status = !capture           ? cudaStreamCaptureStatusNone
            : capture->invalid ? cudaStreamCaptureStatusInvalidated
                               : cudaStreamCaptureStatusActive;
  if (capture && id) *id = capture->id;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t s, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(s, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* n) {
  return *n = graph->nodes->size() + machine().counts_only, cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* e, cudaGraph_t g, unsigned long long) {
  return *e = new CUgraphExec_st{*g}, cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  Lock lock;
  TRY(fail_if_unsafe());
  return delete graph, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t s) {
  Lock lock;
  if (resolved(s)->capture) return refuse(s->capture);
  ++virtual_gpu_counts.graphs;
  return enqueue(s, [nodes = graph->nodes] {
    for (const Work& node : *nodes) node();
  });
}

CUresult cuStreamCreate(CUstream* s, unsigned flags) {
  return CUresult(cudaStreamCreateWithFlags(s, flags));
}

}  // extern "C"
