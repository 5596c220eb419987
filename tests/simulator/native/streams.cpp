// The runtime's streams and events, by the rules of the CUDA programming guide.
#include <chrono>

#include "device.h"

// The card lags as far behind the host as it may: an event is done only after this many queries.
constexpr int POLLS_UNTIL_DONE = 1000;

static bool is_nccl_watchdog() {
  char name[16];
  pthread_getname_np(pthread_self(), name, sizeof name);
  return strstr(name, "nccl");
}

static cudaError_t refuse_to_ask(Event* event) {
  if (event->recording) return spoil(event->recording, cudaErrorCapturedEvent);
  return refuse_while_recording();
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(Stream** stream, unsigned, int) {
  LOCKED;
  *stream = new Stream{int(state().streams.size())};
  state().streams.push_back(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(Stream** stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(void*, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  *least = 0;
  *most = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(void*) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(void* handle) {
  LOCKED;
  Stream* stream = stream_of(handle);
  if (stream->recording) return spoil(stream->recording, cudaErrorStreamCaptureUnsupported);
  if (auto error = refuse_while_recording()) return error;
  host_waits(stream->clock);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(void* handle) { return cudaStreamSynchronize(handle); }

cudaError_t cudaDeviceSynchronize() {
  LOCKED;
  if (!state().recordings.empty())
    return spoil(*state().recordings.begin(), cudaErrorStreamCaptureUnsupported);
  host_waits_for_all();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(Event** event, unsigned) {
  *event = new Event;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(Event* event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(Event* event, void* handle) {
  LOCKED;
  const Stream* stream = stream_of(handle);
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  const Clock& clock = stream->recording ? stream->recorded_clock : stream->clock;
  *event = {clock, stream->recording, now.count()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(Event* event, void* stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(Event* event) {
  LOCKED;
  if (auto error = refuse_to_ask(event)) return error;
  host_waits(event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(Event* event) {
  LOCKED;
  if (auto error = refuse_to_ask(event)) return error;
  // What the watchdog sees orders nothing for the other threads.
  if (has_finished(event->clock) || is_nccl_watchdog()) return cudaSuccess;
  if (++event->polls < POLLS_UNTIL_DONE) return fail(cudaErrorNotReady);
  host_learns(event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, Event* first, Event* last) {
  LOCKED;
  if (!has_finished(first->clock) || !has_finished(last->clock)) return fail(cudaErrorNotReady);
  *milliseconds = 1000 * (last->seconds - first->seconds);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(void* handle, Event* event, unsigned) {
  LOCKED;
  Stream* stream = stream_of(handle);
  Recording *own = stream->recording, *other = event->recording;
  if (!other) {
    if (own && !has_finished(event->clock)) return spoil(own, cudaErrorStreamCaptureIsolation);
    if (!own) merge(stream->clock, event->clock);
    return cudaSuccess;
  }
  if (other->has_ended) return fail(cudaErrorInvalidValue);
  if (stream->number == 0) return spoil(other, cudaErrorStreamCaptureImplicit);
  if (own && own != other) return spoil(own, cudaErrorStreamCaptureMerge);
  stream->recording = other;  // waiting for a recorded event joins that recording
  other->streams.insert(stream);
  merge(stream->recorded_clock, event->clock);
  return cudaSuccess;
}
}
