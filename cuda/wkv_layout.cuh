// What the consumers and producers of wkv_tiled.cu agree on: tensors, shared memory and a block's
// range.
#pragma once
#include "common.cuh"

// A barrier for the whole block that, unlike __syncthreads, warps may reach from different lines.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "Before sm_70 a barrier must be reached from one line. See runs_in_tiles in wkv_tiles.py."
#endif
#ifndef BLOCK_BARRIER
#define BLOCK_BARRIER() asm volatile("barrier.sync 0;" ::: "memory")
#endif

constexpr int HEAD = 64;
constexpr int CHUNK = 8;               // steps between two barriers
constexpr int GROUPS = HEAD / SUMMED;  // consumers that share one sum; they lie in one warp
constexpr int CONSUMERS = GROUPS * WIDTH / OWNED;
static_assert(SPAN % CHUNK == 0 && CONSUMERS % 32 == 0 && SUMMED % 4 == 0 && OWNED <= GROUPS);
static_assert(!BY_KEY || WIDTH == HEAD);

// A step reads the state at r and writes k times v: the main pair. RWKV-7 has a second, which reads
// `sa` at minus kk and writes `kk_a` times that.
constexpr bool IS_WKV7 = VERSION == 7;
constexpr int PAIRS = IS_WKV7 ? 2 : 1;
constexpr int MAIN = 0, REMOVAL = PAIRS - 1;

// See wkv_producer.cuh. Such a pass gives each read twice: whole, and without the latest write.
constexpr bool WRITES_LATE = BY_KEY && !IS_WKV7;
constexpr int OLDER = 1;

// A list of tensors always arrives as ten pointers.
struct Sequences {
  Element *r, *k, *v, *w, *kk, *kk_a, *unused[4];
};

// As `_Tensors` in rwkvtrain/ops/wkv_glue.py, which gives the shapes and says what may be null.
struct Tensors {
  const float* params;
  Sequences inputs, grads;
  const float *first_state, *grad_last_state;
  float *end, *y;
  const float* grad_y;
  float *sa, *grad_sa, *span_states, *grad_span_states, *terms, *span_ends, *grad_params;
};

// A chunk, as the producers leave it for the consumers.
struct alignas(16) Staged {
  float read_rows[PAIRS][CHUNK][HEAD];   // a read sums the matrix times such a row
  float write_rows[PAIRS][CHUNK][HEAD];  // a write adds such a row times the factors
  float factors[BY_KEY ? PAIRS : 1][CHUNK][WIDTH];
  float decays[IS_WKV7 ? 1 : CHUNK][HEAD];  // RWKV-7 decays once, for the whole chunk
};

// The sums of a chunk's reads.
using Results = float[WRITES_LATE ? 2 : PAIRS][CHUNK][WIDTH];

// The part of the tensors that a block works on. An iteration is a chunk, counted in the pass's
// direction.
template <bool BACKWARDS>
struct BlockRange {
  int channels;
  int span;           // the first that it visits in time's order
  int steps, chunks;  // how many it visits; none past the sequence's end
  int head_channel;   // the head's first
  int first_owned;    // within the head
  long long batch, origin;
  long long first_slice;   // of its sequence, in the tensors that have one for each span
  long long first_border;  // and in those that have one for each border between two spans
  bool ends_sequence;

  __device__ explicit BlockRange(LaunchRange all) : channels(all.channels) {
    const int parts = BY_KEY ? ceil_div(all.time, SPAN) : HEAD / WIDTH, heads = channels / HEAD;
    const int part = blockIdx.x % parts, head = blockIdx.x / parts;
    span = BY_KEY ? part : 0;
    batch = head / heads;
    const Sequence sequence = all.sequence(batch);
    steps = BY_KEY ? min(SPAN, sequence.length - span * SPAN) : sequence.length;
    chunks = ceil_div(steps, CHUNK);
    head_channel = head % heads * HEAD;
    first_owned = BY_KEY ? 0 : part * WIDTH;
    origin = (sequence.first + span * SPAN) * channels + head_channel;
    first_slice = sequence.first_slice(SPAN);
    // Any two borders lie at least SPAN tokens apart, so each gets a place of its own.
    first_border = sequence.first / SPAN;
    ends_sequence = span * SPAN + steps == sequence.length;
  }

  __device__ int chunk_at(int iteration) const {
    return BACKWARDS ? chunks - 1 - iteration : iteration;
  }
  // CHUNK or more, except in the last chunk.
  __device__ int steps_left(int iteration) const { return steps - chunk_at(iteration) * CHUNK; }
  __device__ static int step_at(int count) { return BACKWARDS ? CHUNK - 1 - count : count; }

  // Of the head's first channel, in a tensor shaped (batch, time, channels).
  __device__ long long index_of(int iteration) const {
    return origin + (long long)chunk_at(iteration) * CHUNK * channels;
  }

  __device__ long long in_state(int key, int value) const {
    return (batch * HEAD + key) * channels + head_channel + value;
  }

  // In a tensor shaped (spans, channels).
  __device__ long long in_span(int key) const {
    return (first_slice + span) * channels + head_channel + key;
  }

  // The matrix between the span `number` and the one after it, as [value][key].
  __device__ float* state_after(float* span_states, int number) const {
    return span_states + ((first_border + number) * channels + head_channel) * HEAD;
  }
};
