// Cross-entropy, logit penalty and their gradient, written over the logits. The formulas are in
// rwkvtrain/ops/reference.py. A block takes one token, and reads its logits twice.
#include "common.cuh"

constexpr float LOWEST = -1e38f;

// The sum of exp(logit - top) over some logits, and the first place of the largest.
struct Summary {
  float top, sum;
  int likeliest;
};

__device__ inline Summary join(const Summary& a, const Summary& b) {
  const bool first = a.top > b.top || (a.top == b.top && a.likeliest < b.likeliest);
  const float top = first ? a.top : b.top;
  return {top, a.sum * __expf(a.top - top) + b.sum * __expf(b.top - top),
          first ? a.likeliest : b.likeliest};
}

struct Logits {
  int first, count;

  __device__ int at(int i) const { return first + i * THREADS; }
  __device__ bool has(int i) const { return at(i) < count; }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    cross_entropy_forward(Span span, Element* logits, const long long* __restrict__ targets,
                          float* __restrict__ results, int vocab_size, float penalty,
                          const float* __restrict__ scale_at) {
  __shared__ Summary board[THREADS];
  __shared__ float wanted;
  const int me = threadIdx.x;
  Element* row = logits + (long long)blockIdx.x * span.channels;
  const long long target = targets[blockIdx.x];
  const bool scored = target >= 0;

  Summary mine = {LOWEST, 0.f, 0};
  for (Logits run = {me, scored ? vocab_size : 0}; run.has(0); run.first += THREADS * STEPS) {
    float x[STEPS];
    load_steps(x, row, run, 0);
    Summary part = {LOWEST, 0.f, 0};
#pragma unroll
    for (int i = 0; i < STEPS; ++i)
      if (run.has(i) && x[i] > part.top) part = {x[i], 0.f, run.at(i)};
#pragma unroll
    for (int i = 0; i < STEPS; ++i)
      if (run.has(i)) part.sum += __expf(x[i] - part.top);
    mine = join(mine, part);
  }
  board[me] = mine;
  if (me == 0) wanted = scored && target < vocab_size ? widen(row[target]) : __uint_as_float(~0u);
  for (int reach = THREADS / 2; reach > 0; reach /= 2) {
    __syncthreads();  // summaries written
    if (me < reach) board[me] = join(board[me], board[me + reach]);
  }
  __syncthreads();  // total written
  const Summary all = board[0];
  if (me == 0) {
    results[2 * blockIdx.x] = scored ? logf(all.sum) + (all.top - wanted) : 0.f;
    results[2 * blockIdx.x + 1] = scored ? all.top * all.top : 0.f;
  }
  if (!scale_at) return;
  const float scale = *scale_at;

  const float per_sum = __fdividef(1.f, all.sum);
  for (Logits run = {me, span.channels}; run.has(0); run.first += THREADS * STEPS) {
    float x[STEPS];
    load_steps(x, row, run, 0);
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      if (!run.has(i)) continue;
      float slope = __expf(x[i] - all.top) * per_sum;
      if (run.at(i) == target) slope -= 1.f;
      if (run.at(i) == all.likeliest) slope += 2.f * penalty * all.top;
      row[run.at(i)] = narrow(scored && run.at(i) < vocab_size ? slope * scale : 0.f);
    }
  }
}
