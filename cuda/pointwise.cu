// The ops that look at one element at a time. The formulas are in rwkvtrain/ops/reference.py.
//
// A block takes STEPS runs of THREADS neighbouring elements, and issues all its loads first.
#include "common.cuh"

struct Run {
  long long first, end;

  __device__ explicit Run(Span span)
      : first((long long)blockIdx.x * THREADS * STEPS + threadIdx.x),
        end((long long)span.batch * span.time * span.channels) {}

  __device__ long long at(int i) const { return first + i * THREADS; }
  __device__ bool has(int i) const { return at(i) < end; }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    squared_relu_forward(Span span, const Element* __restrict__ input,
                         Element* __restrict__ output) {
  const Run run(span);
  float x[STEPS];
  load_steps(x, input, run, 0);
#pragma unroll
  for (int i = 0; i < STEPS; ++i)
    if (run.has(i)) output[run.at(i)] = narrow(x[i] < 0.f ? 0.f : x[i] * x[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    squared_relu_backward(Span span, const Element* __restrict__ output,
                          const Element* __restrict__ grad_output,
                          Element* __restrict__ grad_input) {
  const Run run(span);
  float square[STEPS], g[STEPS];
  load_steps(square, output, run, 0);
  load_steps(g, grad_output, run, 0);
#pragma unroll
  for (int i = 0; i < STEPS; ++i)
    if (run.has(i)) grad_input[run.at(i)] = narrow(2.f * sqrtf(square[i]) * g[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_add_forward(Span span, const float* __restrict__ stream,
                      const Element* __restrict__ value, const Element* __restrict__ gate,
                      float* __restrict__ output) {
  const Run run(span);
  float base[STEPS], v[STEPS], r[STEPS];
  load_steps(base, stream, run, 0);
  load_steps(v, value, run, 0);
  load_steps(r, gate, run, 0);
#pragma unroll
  for (int i = 0; i < STEPS; ++i)
    if (run.has(i)) output[run.at(i)] = base[i] + sigmoid(r[i]) * v[i];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_add_backward(Span span, const Element* __restrict__ value,
                       const Element* __restrict__ gate, const float* __restrict__ grad_output,
                       Element* __restrict__ grad_value, Element* __restrict__ grad_gate) {
  const Run run(span);
  float g[STEPS], v[STEPS], r[STEPS];
  load_steps(g, grad_output, run, 0);
  load_steps(v, value, run, 0);
  load_steps(r, gate, run, 0);
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    if (!run.has(i)) continue;
    const float open = sigmoid(r[i]);
    grad_value[run.at(i)] = narrow(g[i] * open);
    grad_gate[run.at(i)] = narrow(g[i] * open * v[i] * (1.f - open));
  }
}

__device__ inline unsigned scrambled(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    dropout_forward(Span span, const float* __restrict__ input, float* __restrict__ output,
                    const unsigned* __restrict__ seed_at, unsigned drop_below, float scale) {
  const unsigned seed = *seed_at;
  const Run run(span);
  float x[STEPS];
  load_steps(x, input, run, 0);
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    const unsigned draw = scrambled(scrambled(unsigned(run.at(i))) ^ seed) >> 8;
    if (run.has(i)) output[run.at(i)] = x[i] * (draw >= drop_below ? scale : 0.f);
  }
}
