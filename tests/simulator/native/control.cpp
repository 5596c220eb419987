// What the simulator's Python half calls.
#include "device.h"

extern "C" {

// Between these two, launches carry no data: Python computes the whole operator afterwards.
void simulator_begin_operator() {
  thread().in_operator = true;
  thread().has_launched = thread().has_waited = false;
}

bool simulator_end_operator() {
  thread().in_operator = false;
  return thread().has_launched;
}

void simulator_announce(const Range* ranges, int count) {
  thread().next_ranges.assign(ranges, ranges + count);
}

// The announced ranges, as work on the operator's stream. A recording keeps `compute(number)`.
void simulator_finish_operator(const char* name, void (*compute)(int), int number) {
  Work work{.name = name, .ranges = thread().next_ranges, .is_launch = false};
  if (compute) work.run = [=] { compute(number); };
  submit(thread().last_stream, work);
  LOCKED;
  if (thread().has_waited) host_learns(thread().last_stream->clock);
}

// Adds `check(number)` to the recording on that stream.
void simulator_check_at_replay(void* stream, void (*check)(int), int number) {
  LOCKED;
  Work work{.name = "check", .run = [=] { check(number); }, .is_launch = false};
  if (Recording* recording = stream_of(stream)->recording) recording->work.push_back(work);
}

bool simulator_is_recording() {
  LOCKED;
  return this_thread_records();
}

bool simulator_is_graph_memory(void* pointer) {
  LOCKED;
  return lies_in(state().graph_memory, uint64_t(pointer));
}

void simulator_fault(const char* text) { fault(text); }
void simulator_withhold(uint64_t bytes) { state().withheld_bytes = bytes; }
void simulator_reset_peak() { state().peak_bytes = state().used_bytes; }

// As `Counts` in __init__.py.
void simulator_counts(uint64_t* counts) {
  const State& now = state();
  const uint64_t peak_bytes = now.peak_bytes + CONTEXT_BYTES;
  for (uint64_t count : {now.direct, now.replayed, now.replays, now.waits, peak_bytes})
    *counts++ = count;
}

void simulator_take_tallies(void (*take)(const char*, uint64_t, uint64_t, uint64_t)) {
  std::map<std::string, Tally> tallies;
  {
    LOCKED;
    tallies.swap(state().tallies);
  }
  for (const auto& [name, tally] : tallies)
    take(name.c_str(), tally.direct, tally.replayed, tally.exchanged_bytes);
}
}
