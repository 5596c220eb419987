// What the CUDA kernels share: element types, thread geometry and the scan over time.
//
// rwkvtrain/ops/cuda.py defines:
//   T_MAX    the longest span of time steps in one launch
//   LANES    channels per block (threadIdx.x)
//   CHUNKS   pieces of time that a block works on side by side (threadIdx.y)
//   STEPS    time steps per chunk; they live in registers
//   THREADS  threads per block in the kernels that are no recurrences
//   MIX_ROWS time steps per block in mix.cu
//   SIZE     the op's own constant, such as the number of mixes
//   DECAYING_ANCHORS, ERASING_ANCHORS  see shared/recurrence.h
//   ELEMENT_FLOAT32, ELEMENT_FLOAT16 or ELEMENT_BFLOAT16
#pragma once
#include "half.cuh"

constexpr int TILE = CHUNKS * STEPS;

__device__ inline float widen(float x) { return x; }

#if defined(ELEMENT_FLOAT32)
using Element = float;
__device__ inline Element narrow(float x) { return x; }
#elif defined(ELEMENT_FLOAT16)
using Element = unsigned short;
__device__ inline float widen(Element x) { return half_to_float(x); }
__device__ inline Element narrow(float x) { return float_to_half(x); }
#elif defined(ELEMENT_BFLOAT16)
// By bit operations, because cards before sm_80 have no bf16 instructions.
using Element = unsigned short;
__device__ inline float widen(Element x) { return __uint_as_float(unsigned(x) << 16); }
__device__ inline Element narrow(float x) {
  const unsigned bits = __float_as_uint(x);
  const unsigned nearest_even = bits + 0x7fffu + ((bits >> 16) & 1u);
  return x != x ? Element(0x7fc0) : Element(nearest_even >> 16);
}
#endif

__device__ inline float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

// The steps [start, start + length) of tensors shaped (batch, time, channels).
struct Span {
  int batch, time, channels, start, length;
};

// The row and channel that a thread works on. Threads past the last channel stay in the block
// for its barriers: they have no steps and write nothing.
struct Place {
  long long batch, first;
  int channel, channels, length;
  bool live;

  __device__ explicit Place(Span span) : channels(span.channels) {
    const int groups = (channels + blockDim.x - 1) / blockDim.x;
    const int wanted = blockIdx.x % groups * blockDim.x + threadIdx.x;
    batch = blockIdx.x / groups;
    live = wanted < channels;
    channel = live ? wanted : channels - 1;
    length = live ? min(span.length, T_MAX) : 0;
    first = (batch * span.time + span.start) * channels + channel;
  }

  __device__ bool has(int step) const { return step < length; }
  __device__ long long at(int step) const { return first + (long long)step * channels; }
  // Index into a tensor shaped (batch, rows, channels).
  __device__ long long in_row(int row, int rows) const {
    return (batch * rows + row) * channels + channel;
  }
};

__device__ inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

// N steps of a tensor, at `where.at(step)`; zero unless `where.has(step)`. All loads are issued
// before any is used.
template <int N, typename Stored, typename Where>
__device__ inline void load_steps(float (&values)[N], const Stored* tensor, const Where& where,
                                  int begin) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    values[i] = widen(where.has(begin + i) ? tensor[where.at(begin + i)] : Stored(0));
}

// Adds up each row of `parts` in a fixed order. All THREADS of the block have to call this.
template <int N>
__device__ inline void add_over_block(const float (&parts)[N][THREADS + 1], float (&totals)[N]) {
  __syncthreads();  // block's parts written
  if (threadIdx.x < N) {
    float sums[4] = {};
#pragma unroll 4
    for (int thread = 0; thread < THREADS; thread += 4)
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += parts[threadIdx.x][thread + i];
    totals[threadIdx.x] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  __syncthreads();  // totals written
}

template <typename Piece>
using Board = Piece[2][CHUNKS][LANES];

template <typename Piece>
struct Scanned {
  Piece before;   // all that precedes this thread's chunk
  Piece through;  // the same with this chunk
  Piece total;    // the same with the whole tile
};

// Scans the chunks of a tile in log2(CHUNKS) rounds. `join(earlier, later)` must be associative.
// Every thread of the block has to call this.
template <typename Piece>
__device__ inline Scanned<Piece> scan(Piece carried, Piece mine, int position,
                                      Board<Piece>& board) {
  const int lane = threadIdx.x;
  if (position == 0) mine = join(carried, mine);
  int side = 0;
#pragma unroll
  for (int reach = 1; reach < CHUNKS; reach *= 2, side ^= 1) {
    board[side][position][lane] = mine;
    __syncthreads();  // round written
    if (position >= reach) mine = join(board[side][position - reach][lane], mine);
  }
  board[side][position][lane] = mine;
  __syncthreads();  // results written
  Scanned<Piece> result = {carried, mine, board[side][CHUNKS - 1][lane]};
  if (position > 0) result.before = board[side][position - 1][lane];
  __syncthreads();  // board free for the next tile
  return result;
}
