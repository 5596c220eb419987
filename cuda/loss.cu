// Cross-entropy, logit penalty and their gradient, written over the logits. The formulas are in
// rwkvtrain/ops/reference.py.
//
// A block takes one token, and reads its logits twice. Blocks are as large as they can be, so that
// few rows are in flight and the second read finds its row in the cache.
#include "packs.cuh"

constexpr float LOWEST = -1e38f;
constexpr int PACK = 16 / sizeof(Element), MOST_THREADS = 1024;

// The sum of exp(logit - top) over some logits, and the first place of the largest.
struct Summary {
  float top, sum;
  int likeliest;
};

__device__ inline Summary over_warp(const Summary& mine) {
  float top = mine.top;
  EACH(round, 5) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1 << round));
  int likeliest = mine.top == top ? mine.likeliest : 0x7fffffff;
  EACH(round, 5) likeliest = min(likeliest, __shfl_xor_sync(ALL_LANES, likeliest, 1 << round));
  return {top, lane_sum<WARP>(mine.sum * quick_exp(mine.top - top)), likeliest};
}

// The logits that a thread holds at once. Unless they make a pack, neighbours in a row go to
// neighbouring threads.
struct Columns {
  int first = threadIdx.x * (ALIGNED ? PACK : 1);

  __device__ int at(int i) const { return first + i * (ALIGNED ? 1 : blockDim.x); }
  __device__ void advance() { first += PACK * blockDim.x; }

  __device__ void read(float (&x)[PACK], const Element* row, int width) const {
    if constexpr (ALIGNED) {
      load(x, row + first, PACK);
    } else {
      EACH(i, PACK) x[i] = widen(at(i) < width ? row[at(i)] : Element(0));
    }
  }

  __device__ void write(Element* row, const float (&x)[PACK], int width) const {
    if constexpr (ALIGNED) {
      store(row + first, x, PACK);
    } else {
      EACH(i, PACK) if (at(i) < width) row[at(i)] = narrow(x[i]);
    }
  }

  __device__ void fill_from(int column, float (&x)[PACK], float filler) const {
    if (at(PACK - 1) < column) return;
    EACH(i, PACK) if (at(i) >= column) x[i] = filler;
  }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    cross_entropy_forward(Span span, Element* logits, const long long* __restrict__ targets,
                          float* __restrict__ results, int vocab_size, float penalty,
                          const float* __restrict__ scale_at) {
  __shared__ Summary board[MOST_THREADS / WARP];
  const int width = span.channels, lane = threadIdx.x % WARP;
  Element* row = logits + (long long)blockIdx.x * width;
  const long long given = targets[blockIdx.x];
  const bool scored = given >= 0;
  const int target = scored && given < vocab_size ? given : -1, counted = scored ? vocab_size : 0;
  const float not_a_number = __uint_as_float(~0u), minus_infinity = __uint_as_float(0xff800000u);
  const float wanted = threadIdx.x == 0 && target >= 0 ? widen(row[target]) : not_a_number;

  const Summary nothing = {LOWEST, 0.f, 0};
  Summary mine = nothing;
#pragma unroll 2
  for (Columns columns; columns.first < counted; columns.advance()) {
    float x[PACK];
    columns.read(x, row, width);
    columns.fill_from(counted, x, minus_infinity);
    const float top_before = mine.top;
    EACH(i, PACK) {
      mine.likeliest = x[i] > mine.top ? columns.at(i) : mine.likeliest;
      mine.top = fmaxf(mine.top, x[i]);
    }
    mine.sum *= quick_exp(top_before - mine.top);
    EACH(i, PACK) mine.sum += quick_exp(x[i] - mine.top);
  }
  mine = over_warp(mine);
  if (lane == 0) board[threadIdx.x / WARP] = mine;
  __syncthreads();  // warps' summaries written
  mine = nothing;
  if (lane < blockDim.x / WARP) mine = board[lane];
  const Summary all = over_warp(mine);
  if (threadIdx.x == 0) {
    results[2 * blockIdx.x] = scored ? logf(all.sum) + (all.top - wanted) : 0.f;
    results[2 * blockIdx.x + 1] = scored ? all.top * all.top : 0.f;
  }
  if (!scale_at) return;

  const float scale = *scale_at, factor = __fdividef(scale, all.sum);
  const float penalty_slope = 2.f * penalty * all.top * scale;
#pragma unroll 2
  for (Columns columns; columns.first < width; columns.advance()) {
    float x[PACK];
    columns.read(x, row, width);
    EACH(i, PACK) {
      x[i] = quick_exp(x[i] - all.top) * factor;
      if (columns.at(i) == target) x[i] -= scale;
      if (columns.at(i) == all.likeliest) x[i] += penalty_slope;
    }
    columns.fill_from(counted, x, 0.f);
    columns.write(row, x, width);
  }
}
