// The CPU side of task.h, built once per head size: a head is a few of the machine's vectors.
#include "common.h"

#define DEVICE [[gnu::always_inline]] inline
#define SHARED
#define UNROLL
#define ROLLED
#define EACH_LANE(i) for (int i = 0; i < SIZE; ++i)
#define EACH_VECTOR _Pragma("GCC unroll 32") for (int j = 0; j < VECTORS; ++j)

namespace {

using Element = float;
constexpr int VECTORS = (SIZE + WIDTH - 1) / WIDTH;

struct V {
  Vec parts[VECTORS];

  DEVICE float operator[](int lane) const { return reinterpret_cast<const float*>(parts)[lane]; }
};
using Row = V;

#define OPERATOR(op)                                                                             \
  DEVICE V operator op(V a, const V& b) { EACH_VECTOR a.parts[j] op##= b.parts[j]; return a; }   \
  DEVICE V operator op(V a, float b) { EACH_VECTOR a.parts[j] op##= b; return a; }               \
  DEVICE V operator op(float a, V b) { EACH_VECTOR b.parts[j] = a op b.parts[j]; return b; }
OPERATOR(+)
OPERATOR(-)
OPERATOR(*)

DEVICE V& operator+=(V& a, const V& b) { EACH_VECTOR a.parts[j] += b.parts[j]; return a; }
DEVICE V exp_of(V x) { EACH_VECTOR x.parts[j] = exp(x.parts[j]); return x; }
DEVICE V sigmoid(V x) { EACH_VECTOR x.parts[j] = ::sigmoid(x.parts[j]); return x; }
DEVICE float rsqrt_of(float x) { return 1.f / std::sqrt(x); }
DEVICE void put(Row& row, const V& x) { EACH_VECTOR row.parts[j] = x.parts[j]; }
DEVICE const V& get(const Row& row) { return row; }
DEVICE void sync() {}

DEVICE V where_below(V x, float limit, const V& yes, const V& no) {
  EACH_VECTOR x.parts[j] = select(x.parts[j] < limit, yes.parts[j], no.parts[j]);
  return x;
}

// A head's slices of successive tokens lie too far apart for the hardware to fetch them ahead.
thread_local int64_t ahead;

DEVICE V load(const float* from) {
  V x;
  EACH_VECTOR x.parts[j] = ::load(from + j * WIDTH, SIZE - j * WIDTH);
  for (int at = 0; at < SIZE; at += 16) __builtin_prefetch(from + ahead + at, 0, 2);
  return x;
}

DEVICE void store(float* to, const V& x) {
  EACH_VECTOR ::store(to + j * WIDTH, SIZE - j * WIDTH, x.parts[j]);
  for (int at = 0; at < SIZE; at += 16) __builtin_prefetch(to + ahead + at, 1, 2);
}

inline V gather(const float* from, int stride) {
  V x = {};
  for (int lane = 0; lane < SIZE; ++lane) x.parts[lane / WIDTH][lane % WIDTH] = from[lane * stride];
  return x;
}

DEVICE float sum(const V& x) {
  Vec total = {};
  EACH_VECTOR total += ::load(reinterpret_cast<const float*>(&x.parts[j]), SIZE - j * WIDTH);
  return sum_of(total);
}

#include "pointwise.h"
#include "task.h"

template <typename Op>
struct Pointwise {
  static constexpr bool RECURRENT = false;

  DEVICE static void load_params(V* p, const Task& task, const float* params) {
    for (int i = 0; i < Op::PARAMETERS; ++i)
      p[i] = load(params + i * task.channels + task.channel);
  }

  DEVICE static void load_inputs(V* x, const Pointers& in, long long at) {
    for (int i = 0; i < Op::INPUTS; ++i) x[i] = load(in.sequence(i) + at);
  }

  DEVICE static void forward(const Task& task, const float* params, const Pointers& in,
                             const Pointers& out) {
    V p[Op::PARAMETERS], x[Op::INPUTS], y[Op::OUTPUTS];
    load_params(p, task, params);
    for (int t = 0; t < task.count; ++t) {
      load_inputs(x, in, task.at(t));
      Op::forward(p, x, y);
      for (int i = 0; i < Op::OUTPUTS; ++i) store(out.sequence(i) + task.at(t), y[i]);
    }
  }

  DEVICE static void backward(const Task& task, const float* params, const Pointers& in,
                              const Pointers& grad_out, float* grad_params,
                              const Pointers& grad_in) {
    V p[Op::PARAMETERS], gp[Op::PARAMETERS] = {}, x[Op::INPUTS], gx[Op::INPUTS], gy[Op::OUTPUTS];
    load_params(p, task, params);
    for (int t = 0; t < task.count; ++t) {
      const long long at = task.at(t);
      load_inputs(x, in, at);
      for (int i = 0; i < Op::OUTPUTS; ++i) gy[i] = load(grad_out.sequence(i) + at);
      Op::backward(p, x, gy, gp, gx);
      for (int i = 0; i < Op::INPUTS; ++i) store(grad_in.sequence(i) + at, gx[i]);
    }
    for (int i = 0; i < Op::PARAMETERS; ++i)
      store(grad_params + task.in_row(i, Op::PARAMETERS), gp[i]);
  }
};

template <typename Op, typename Work>
void for_each_head(Shape shape, Work work) {
  const int slice_length = Op::RECURRENT ? shape.time : BACKWARD_SLICE;
  const int64_t slices = int64_t(shape.batch) * ceil_div(shape.time, slice_length);
  for_each_task(slices * (shape.channels / SIZE), shape, [&](int64_t index) {
    ahead = (Op::RECURRENT ? CHUNK : 2) * shape.channels;
    work(Task(index, shape.time, shape.channels, slice_length, shape.cu_seqlens));
  });
}

}  // namespace

#define DEFINE_KERNELS(name, Op)                                                                \
  extern "C" void name##_forward(Shape shape, const float* params, const Pointers* in,           \
                                 const Pointers* out) {                                         \
    for_each_head<Op>(shape, [=](Task task) __attribute__((flatten)) {                          \
      Op::forward(task, params, *in, *out);                                                      \
    });                                                                                         \
  }                                                                                             \
  extern "C" void name##_backward(Shape shape, const float* params, const Pointers* in,          \
                                  const Pointers* grad_out, float* grad_params,                  \
                                  const Pointers* grad_in) {                                    \
    for_each_head<Op>(shape, [=](Task task) __attribute__((flatten)) {                          \
      Op::backward(task, params, *in, *grad_out, grad_params, *grad_in);                          \
    });                                                                                         \
  }

#define DEFINE_PER_TOKEN_KERNELS(name, Op) DEFINE_KERNELS(name, Pointwise<Op>)

EACH_OP(DEFINE_KERNELS)
EACH_PER_TOKEN_OP(DEFINE_PER_TOKEN_KERNELS)
