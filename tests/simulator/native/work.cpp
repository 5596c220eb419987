// Carries work out, counts it, and looks for races between streams.
#include <fstream>

#include "device.h"

namespace simulator {

void fault(const std::string& text) {
  LOCKED;
  if (state().printed_faults.insert(text).second)
    fprintf(stderr, "simulator: FAULT: %s\n", text.c_str());
  // A file, so that a test also learns of the faults of the processes that it starts.
  if (const char* log = getenv("SIMULATOR_FAULTS")) std::ofstream(log, std::ios::app) << text + "\n";
}

cudaError_t fail(cudaError_t error) {
  if (error) thread().error = error;
  return error;
}

Stream* stream_of(void* handle) {
  const bool is_default = uintptr_t(handle) < 3;  // null, cudaStreamLegacy or cudaStreamPerThread
  return is_default ? state().streams[0] : static_cast<Stream*>(handle);
}

uint64_t tick_of(const Clock& clock, Stream* stream) {
  const auto found = clock.find(stream);
  return found == clock.end() ? 0 : found->second;
}

void merge(Clock& into, const Clock& other) {
  for (auto [stream, tick] : other) into[stream] = std::max(into[stream], tick);
}

bool has_finished(const Clock& clock) {
  for (auto [stream, tick] : clock)
    if (tick_of(state().host, stream) < tick) return false;
  return true;
}

void host_learns(const Clock& clock) {
  merge(state().host, clock);
  for (Stream* stream : state().streams) {
    const uint64_t done = tick_of(state().host, stream);
    const auto is_done = [&](const auto& item) { return item.tick <= done; };
    for (const Arrival& arrival : stream->arrivals)
      if (is_done(arrival)) memcpy(arrival.to, arrival.bytes.data(), arrival.bytes.size());
    std::erase_if(stream->arrivals, is_done);
    std::erase_if(stream->pending, is_done);
  }
}

void host_waits(const Clock& clock) {
  state().waits += !has_finished(clock);
  thread().has_waited = true;
  host_learns(clock);
}

void host_waits_for_all() {
  Clock all;
  for (Stream* stream : state().streams) merge(all, stream->clock);
  host_waits(all);
}

static std::string describe(const std::string& name, const Range& range, const Stream* stream) {
  const char* verb = range.is_written ? " writes" : " reads";
  return name + verb + " on stream " + std::to_string(stream->number);
}

static void look_for_races(Stream* stream, const Work& work) {
  for (Stream* other : state().streams) {
    if (other == stream) continue;
    const uint64_t awaited = tick_of(stream->clock, other);
    for (auto earlier = other->pending.rbegin();
         earlier != other->pending.rend() && earlier->tick > awaited; ++earlier)
      for (const Range& range : work.ranges)
        if (range.conflicts_with(earlier->range))
          fault("race: " + describe(work.name, range, stream) + " what " +
                describe(earlier->name, earlier->range, other));
  }
}

static bool is_all_allocated(const Work& work) {
  return std::ranges::all_of(work.ranges, [](const Range& range) {
    return !range.size || lies_in(state().device_memory, range.start) ||
           lies_in(state().pinned_memory, range.start);
  });
}

// Without values only copies carry data, and the next kernel forgets it: all results read as zero.
static void forget_small_writes() {
  for (const Range& range : state().small_writes)
    if (lies_in(state().device_memory, range.start)) memset((void*)range.start, 0, range.size);
  state().small_writes.clear();
}

static void count(const Work& work, bool is_replay) {
  Tally& tally = state().tallies[work.name];
  ++(is_replay ? tally.replayed : tally.direct);
  ++(is_replay ? state().replayed : state().direct);
  tally.exchanged_bytes += work.exchanged_bytes;
}

void perform(Stream* stream, const Work& work, bool is_replay) {
  {
    LOCKED;
    merge(stream->clock, state().host);
    const uint64_t tick = ++stream->clock[stream];
    if (computes_values()) {
      look_for_races(stream, work);
      for (const Range& range : work.ranges) stream->pending.push_back({tick, range, work.name});
      if (is_replay && !is_all_allocated(work))
        return fault("stale buffer: a replayed " + work.name + " uses freed or unpinned memory");
    } else if (!work.run) {
      forget_small_writes();
    }
    if (work.is_launch) count(work, is_replay);
  }
  if (work.run) work.run();
}

cudaError_t submit(void* handle, Work work) {
  LOCKED;
  Stream* stream = thread().last_stream = stream_of(handle);
  thread().has_launched = true;
  if (Recording* recording = stream->recording) {
    if (recording->is_spoiled) return fail(cudaErrorStreamCaptureInvalidated);
    ++stream->recorded_clock[stream];
    recording->work.push_back(std::move(work));
    return cudaSuccess;
  }
  if (this_thread_records())
    fault(work.name + " ran on stream " + std::to_string(stream->number) + ", beside a recording");
  held.unlock();
  perform(stream, work, false);
  return cudaSuccess;
}

// For the kernels of torch and its libraries, which are only counted. values.py gives their results.
cudaError_t launch(void* stream, const std::string& name) {
  if (computes_values() && !thread().in_operator)
    fault("the simulator has no values for " + name + ", launched outside torch's dispatcher");
  return submit(stream, {name});
}

}  // namespace simulator
