// The CPU side of shared/pointwise.h. A task takes whole tokens, so it reads each tensor in order.
#include "head.h"

#define DEVICE INLINE
#define UNROLL _Pragma("GCC unroll 8")

INLINE float rsqrt_of(float x) { return 1.f / std::sqrt(x); }

#include "pointwise.h"

namespace {

constexpr int FORWARD_SLICE = 8;  // tokens; few, so that the decoder's rows reach all threads
// In elements. With up to 19 tensors side by side, more would overfill the first-level cache.
constexpr int AHEAD = 256 / sizeof(Element);

template <typename Stored>
INLINE V read(const Stored* from) {
  prefetch_head(from, AHEAD);
  return load_head(from);
}

template <typename Stored>
INLINE void write(Stored* to, const V& x) {
  prefetch_head(to, AHEAD);
  store_head(to, x);
}

// `per_head` is the index of the tensor, if any, that has one fp32 number for each head.
INLINE V read(const Pointers& tensors, int i, int per_head, int64_t at) {
  return i == per_head ? filled(tensors.fp32(i)[at / SIZE]) : read(tensors.sequence(i) + at);
}

INLINE void write(const Pointers& tensors, int i, int per_head, int64_t at, const V& x) {
  if (i == per_head) tensors.fp32(i)[at / SIZE] = x[0];
  else write(tensors.sequence(i) + at, x);
}

template <typename Op>
struct Operands {
  V p[Op::PARAMETERS], x[Op::INPUTS];

  INLINE Operands(const float* params, int channels, const Pointers& in, int64_t at) {
    EACH(i, Op::PARAMETERS) p[i] = load_head(params + i * channels);
    EACH(i, Op::INPUTS) {
      if (Op::FIRST_IN_FP32 && i == 0) x[i] = read(in.fp32(i) + at);
      else x[i] = read(in, i, Op::PER_HEAD_INPUT, at);
    }
  }
};

template <typename Op>
void forward(Shape shape, const float* params, const Pointers in, const Pointers out) {
  const int channels = shape.channels;
  const int64_t tokens = int64_t(shape.batch) * shape.time;
  for_each_task((tokens + FORWARD_SLICE - 1) / FORWARD_SLICE, shape, [=](int64_t task) {
    const int64_t end = std::min(tokens, (task + 1) * FORWARD_SLICE);
    for (int64_t token = task * FORWARD_SLICE; token < end; ++token)
      for (int c = 0; c < channels; c += SIZE) {
        const int64_t at = token * channels + c;
        const Operands<Op> own(params + c, channels, in, at);
        V y[Op::OUTPUTS];
        Op::forward(own.p, own.x, y);
        EACH(i, Op::OUTPUTS) write(out, i, Op::PER_HEAD_OUTPUT, at, y[i]);
      }
  });
}

// `grad_params` gets one copy per task, which the caller adds up.
template <typename Op>
void backward(Shape shape, const float* params, const Pointers in, const Pointers grad_out,
              float* grad_params, const Pointers grad_in) {
  const int channels = shape.channels, per_row = ceil_div(shape.time, BACKWARD_SLICE);
  for_each_task(int64_t(shape.batch) * per_row, shape, [=](int64_t task) {
    float* const sums = grad_params + task * Op::PARAMETERS * channels;
    std::fill_n(sums, Op::PARAMETERS * channels, 0.f);
    const int start = task % per_row * BACKWARD_SLICE;
    for (int t = start; t < std::min(start + BACKWARD_SLICE, shape.time); ++t)
      for (int c = 0; c < channels; c += SIZE) {
        const int64_t at = (task / per_row * shape.time + t) * channels + c;
        const Operands<Op> own(params + c, channels, in, at);
        V gy[Op::OUTPUTS + Op::REPEATED], gp[Op::PARAMETERS], gx[Op::INPUTS];
        EACH(i, Op::OUTPUTS + Op::REPEATED) gy[i] = read(grad_out, i, Op::PER_HEAD_OUTPUT, at);
        EACH(i, Op::PARAMETERS) gp[i] = load_head(sums + i * channels + c);
        Op::backward(own.p, own.x, gy, gp, gx);
        EACH(i, Op::PARAMETERS) store_head(sums + i * channels + c, gp[i]);
        EACH(i, Op::INPUTS) {
          if (Op::FIRST_IN_FP32 && i == 0) write(grad_in.fp32(i) + at, gx[i]);
          else write(grad_in, i, Op::PER_HEAD_INPUT, at, gx[i]);
        }
      }
  });
}

}  // namespace

#define DEFINE_KERNELS(name, Op)                                                        \
  extern "C" void name##_forward(Shape shape, const float* params, const Pointers* in,  \
                                 const Pointers* out) {                                 \
    forward<Op>(shape, params, *in, *out);                                              \
  }                                                                                     \
  extern "C" void name##_backward(Shape shape, const float* params, const Pointers* in, \
                                  const Pointers* grad_out, float* grad_params,         \
                                  const Pointers* grad_in) {                            \
    backward<Op>(shape, params, *in, *grad_out, grad_params, *grad_in);                 \
  }

EACH_PER_TOKEN_OP(DEFINE_KERNELS)
