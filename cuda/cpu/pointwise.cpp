// The ops that look at one element at a time. The formulas are in rwkvtrain/ops/reference.py.
#include "dropout.h"

namespace {

constexpr int64_t SLICE = 1 << 15;

// Calls `work(index, count)` for each vector of a whole tensor.
template <typename Work>
void for_each_element(Shape shape, Work work) {
  const int64_t total = int64_t(shape.batch) * shape.time * shape.channels;
  for_each_task((total + SLICE - 1) / SLICE, shape, [=](int64_t task) {
    const int64_t first = task * SLICE;
    for_each_vector(std::min(SLICE, total - first), [=](int at, int n) { work(first + at, n); });
  });
}

}  // namespace

extern "C" void dropout_forward(Shape shape, const float* input, float* output,
                                const uint32_t* seed, int drop_below, float scale) {
  const DropoutMask mask = {*seed, drop_below, scale};
  for_each_element(shape, [=](int64_t at, int n) {
    store(output + at, n, mask.applied(load(input + at, n), at));
  });
}

extern "C" void squared_relu_forward(Shape shape, const float* input, float* output) {
  for_each_element(shape, [=](int64_t at, int n) {
    const Vec x = load(input + at, n);
    store(output + at, n, select(x < 0.f, Vec{}, x * x));
  });
}

extern "C" void squared_relu_backward(Shape shape, const float* output, const float* grad_output,
                                      float* grad_input) {
  for_each_element(shape, [=](int64_t at, int n) {
    store(grad_input + at, n, 2.f * square_root(load(output + at, n)) * load(grad_output + at, n));
  });
}

extern "C" void gated_add_forward(Shape shape, const float* residual, const float* value,
                                  const float* gate, float* output) {
  for_each_element(shape, [=](int64_t at, int n) {
    store(output + at, n,
          load(residual + at, n) + sigmoid(load(gate + at, n)) * load(value + at, n));
  });
}

extern "C" void gated_add_backward(Shape shape, const float* value, const float* gate,
                                   const float* grad_output, float* grad_value, float* grad_gate) {
  for_each_element(shape, [=](int64_t at, int n) {
    const Vec sigmoid_gate = sigmoid(load(gate + at, n)),
              grad = load(grad_output + at, n) * sigmoid_gate;
    store(grad_value + at, n, grad);
    store(grad_gate + at, n, grad * load(value + at, n) * (1.f - sigmoid_gate));
  });
}

extern "C" void swiglu_forward(Shape shape, const float* gate, const float* up, float* output) {
  for_each_element(shape, [=](int64_t at, int n) {
    const Vec g = load(gate + at, n);
    store(output + at, n, g * sigmoid(g) * load(up + at, n));
  });
}

extern "C" void swiglu_backward(Shape shape, const float* gate, const float* up,
                                const float* grad_output, float* grad_gate, float* grad_up) {
  for_each_element(shape, [=](int64_t at, int n) {
    const Vec g = load(gate + at, n), sigmoid_gate = sigmoid(g);
    const Vec grad = load(grad_output + at, n) * sigmoid_gate;
    store(grad_gate + at, n, grad * load(up + at, n) * (1.f + g * (1.f - sigmoid_gate)));
    store(grad_up + at, n, grad * g);
  });
}

extern "C" void flush_denormals([[maybe_unused]] int threads, [[maybe_unused]] int on) {
#if defined(__SSE__)
#pragma omp parallel num_threads(threads)
  _mm_setcsr(on ? _mm_getcsr() | FLUSH_BITS : _mm_getcsr() & ~FLUSH_BITS);
#endif
}
