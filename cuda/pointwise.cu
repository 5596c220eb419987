// The ops that look at one element at a time. The formulas are in rwkvtrain/ops/reference.py.
//
// A block takes STEPS runs of THREADS neighbouring elements, and issues all its loads first.
#include "dropout.cuh"
#include "packs.cuh"

struct Run {
  long long first, end;

  __device__ explicit Run(Span span)
      : first((long long)blockIdx.x * THREADS * STEPS + threadIdx.x),
        end((long long)span.batch * span.time * span.channels) {}

  __device__ long long at(int i) const { return first + i * THREADS; }
  __device__ bool has(int i) const { return at(i) < end; }
};

// The same elements of a block, in packs of 16 bytes.
struct Packs {
  static constexpr int PACK = 16 / sizeof(Element), COUNT = STEPS / PACK;
  long long first;
  int in_block;

  __device__ explicit Packs(Span span) : first((long long)blockIdx.x * THREADS * STEPS) {
    const long long total = (long long)span.batch * span.time * span.channels;
    in_block = min(total - first, (long long)THREADS * STEPS);
  }

  __device__ int offset(int index) const { return (index * THREADS + threadIdx.x) * PACK; }
  __device__ long long at(int index) const { return first + offset(index); }
  __device__ int left(int index) const { return in_block - offset(index); }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    squared_relu_forward(Span span, const Element* __restrict__ input,
                         Element* __restrict__ output) {
  const Packs packs(span);
  EACH(index, Packs::COUNT) {
    float x[Packs::PACK];
    load(x, input + packs.at(index), packs.left(index));
    EACH(i, Packs::PACK) x[i] = x[i] < 0.f ? 0.f : x[i] * x[i];
    store(output + packs.at(index), x, packs.left(index));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    squared_relu_backward(Span span, const Element* __restrict__ output,
                          const Element* __restrict__ grad_output,
                          Element* __restrict__ grad_input) {
  const Packs packs(span);
  EACH(index, Packs::COUNT) {
    float square[Packs::PACK], grad[Packs::PACK];
    load(square, output + packs.at(index), packs.left(index));
    load(grad, grad_output + packs.at(index), packs.left(index));
    EACH(i, Packs::PACK) grad[i] *= 2.f * quick_root(square[i]);
    store(grad_input + packs.at(index), grad, packs.left(index));
  }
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

extern "C" __global__ void __launch_bounds__(THREADS)
    dropout_forward(Span span, const float* __restrict__ input, float* __restrict__ output,
                    const unsigned* __restrict__ seed, unsigned drop_below, float scale) {
  const Mask mask = {*seed, drop_below, scale};
  const Run run(span);
  float x[STEPS];
  load_steps(x, input, run, 0);
#pragma unroll
  for (int i = 0; i < STEPS; ++i)
    if (run.has(i)) output[run.at(i)] = mask.applied(x[i], run.at(i));
}
