// The CUDA side of shared/pointwise.h, for heads of SIZE channels.
//
// A thread takes four channels through a run of tokens. A head's threads are neighbours in one
// warp, so its sums are shuffles and need no barrier. A block takes a few heads of the same run.
#include "packs.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int PACK = 4;
static_assert(HEAD_LANES <= WARP && PACK * HEAD_LANES >= SIZE);

struct V {
  float at[PACK];
};

#define OPERATOR(op)                       \
  DEVICE V operator op(V a, const V& b) {  \
    EACH(i, PACK) a.at[i] op##= b.at[i];   \
    return a;                              \
  }                                        \
  DEVICE V operator op(V a, float b) {     \
    EACH(i, PACK) a.at[i] op##= b;         \
    return a;                              \
  }                                        \
  DEVICE V operator op(float a, V b) {     \
    EACH(i, PACK) b.at[i] = a op b.at[i];  \
    return b;                              \
  }
OPERATOR(+)
OPERATOR(-)
OPERATOR(*)

DEVICE V& operator+=(V& a, const V& b) { return a = a + b; }
DEVICE float inverse_root(float x) { return rsqrtf(x); }

DEVICE V sigmoid(V x) {
  EACH(i, PACK) x.at[i] = sigmoid(x.at[i]);
  return x;
}

// From this thread's first channel on. A head may leave some of its lanes idle.
DEVICE int left_in_head() {
  return SIZE == PACK * HEAD_LANES ? PACK : SIZE - PACK * int(threadIdx.x % HEAD_LANES);
}

DEVICE float sum(const V& x) {
  float mine = 0.f;
  EACH(i, PACK) mine += exists(i, left_in_head()) ? x.at[i] : 0.f;
  return lane_sum<HEAD_LANES>(mine);
}

#include "pointwise.h"

// Tensors, in the order that rwkvtrain/ops/head_glue.py gives them.
struct Pointers {
  void* at[10];

  DEVICE Element* sequence(int index) const { return static_cast<Element*>(at[index]); }
  DEVICE float* wide(int index) const { return static_cast<float*>(at[index]); }
};

// Threads past the last head stay for their warp's shuffles, with no channels left.
struct Run {
  long long index, first;
  int channel, channels, left, count;

  DEVICE Run(Span span, int length) : channels(span.channels) {
    constexpr int HEADS_PER_BLOCK = THREADS / HEAD_LANES;
    const int blocks = ceil_div(channels / SIZE, HEADS_PER_BLOCK);
    const int head = blockIdx.x % blocks * HEADS_PER_BLOCK + threadIdx.x / HEAD_LANES;
    channel = head * SIZE + PACK * (threadIdx.x % HEAD_LANES);
    left = head * SIZE < channels ? left_in_head() : 0;

    const int run = blockIdx.x / blocks, per_text = ceil_div(span.time, length);
    const int start = run % per_text * length;
    index = run;
    count = min(length, span.time - start);
    first = ((long long)(run / per_text) * span.time + start) * channels + channel;
  }

  DEVICE long long at(int step) const { return first + (long long)step * channels; }
};

template <typename Op>
DEVICE void load_table(V* p, const float* table, const Run& run) {
  EACH(j, Op::PARAMETERS) load(p[j].at, table + j * run.channels + run.channel, run.left);
}

template <typename Op>
DEVICE void load_inputs(V* x, const Pointers& in, long long at, int left) {
  EACH(j, Op::INPUTS) {
    if (Op::WIDE && j == 0) load(x[j].at, in.wide(j) + at, left);
    else load(x[j].at, in.sequence(j) + at, left);
  }
}

template <typename Op>
DEVICE void forward(Span span, const float* table, const Pointers& in, const Pointers& out) {
  const Run run(span, FORWARD_RUN);
  V p[Op::PARAMETERS], x[Op::INPUTS], y[Op::OUTPUTS];
  load_table<Op>(p, table, run);
#pragma unroll 1
  for (int step = 0; step < run.count; ++step) {
    load_inputs<Op>(x, in, run.at(step), run.left);
    Op::forward(p, x, y);
    EACH(j, Op::OUTPUTS) store(out.sequence(j) + run.at(step), y[j].at, run.left);
  }
}

// `grad_table` gets one table per run, which the caller adds up.
template <typename Op>
DEVICE void backward(Span span, const float* table, const Pointers& in, const Pointers& grad_out,
                     float* grad_table, const Pointers& grad_in) {
  const Run run(span, MIX_ROWS);
  V p[Op::PARAMETERS], gp[Op::PARAMETERS] = {}, x[Op::INPUTS], gx[Op::INPUTS], gy[Op::OUTPUTS];
  load_table<Op>(p, table, run);
#pragma unroll 1
  for (int step = 0; step < run.count; ++step) {
    const long long at = run.at(step);
    load_inputs<Op>(x, in, at, run.left);
    EACH(j, Op::OUTPUTS) load(gy[j].at, grad_out.sequence(j) + at, run.left);
    Op::backward(p, x, gy, gp, gx);
    EACH(j, Op::INPUTS) {
      if (Op::WIDE && j == 0) store(grad_in.wide(j) + at, gx[j].at, run.left);
      else store(grad_in.sequence(j) + at, gx[j].at, run.left);
    }
  }
  float* my_table = grad_table + run.index * Op::PARAMETERS * run.channels + run.channel;
  EACH(j, Op::PARAMETERS) store(my_table + j * run.channels, gp[j].at, run.left);
}

#define DEFINE_KERNELS(name, Op)                                                          \
  extern "C" __global__ void __launch_bounds__(THREADS)                                   \
      name##_forward(Span span, const float* table, Pointers in, Pointers out) {          \
    forward<Op>(span, table, in, out);                                                    \
  }                                                                                       \
  extern "C" __global__ void __launch_bounds__(THREADS)                                   \
      name##_backward(Span span, const float* table, Pointers in, Pointers grad_out,      \
                      float* grad_table, Pointers grad_in) {                              \
    backward<Op>(span, table, in, grad_out, grad_table, grad_in);                         \
  }

EACH_PER_TOKEN_OP(DEFINE_KERNELS)
