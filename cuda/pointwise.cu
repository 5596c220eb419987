// The ops that look at one element at a time. The formulas are in rwkvtrain/ops/reference.py.
//
// A block takes STEPS slices of THREADS neighbouring elements, and issues all its loads first.
#include "dropout.cuh"
#include "vectors.cuh"

struct TokenSlice {
  long long first, end;

  __device__ explicit TokenSlice(LaunchRange launch)
      : first((long long)blockIdx.x * THREADS * STEPS + threadIdx.x),
        end((long long)launch.batch * launch.time * launch.channels) {}

  __device__ long long at(int i) const { return first + i * THREADS; }
  __device__ bool has(int i) const { return at(i) < end; }
};

// The same elements of a block, in vectors of 16 bytes.
struct Vectors {
  static constexpr int VECTOR = 16 / sizeof(Element), COUNT = STEPS / VECTOR;
  long long first;
  int in_block;

  __device__ explicit Vectors(LaunchRange launch) : first((long long)blockIdx.x * THREADS * STEPS) {
    const long long total = (long long)launch.batch * launch.time * launch.channels;
    in_block = min(total - first, (long long)THREADS * STEPS);
  }

  __device__ int offset(int index) const { return (index * THREADS + threadIdx.x) * VECTOR; }
  __device__ long long at(int index) const { return first + offset(index); }
  __device__ int left(int index) const { return in_block - offset(index); }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    squared_relu_forward(LaunchRange launch, const Element* __restrict__ input,
                         Element* __restrict__ output) {
  const Vectors vectors(launch);
  EACH(index, Vectors::COUNT) {
    float x[Vectors::VECTOR];
    load(x, input + vectors.at(index), vectors.left(index));
    EACH(i, Vectors::VECTOR) x[i] = x[i] < 0.f ? 0.f : x[i] * x[i];
    store(output + vectors.at(index), x, vectors.left(index));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    squared_relu_backward(LaunchRange launch, const Element* __restrict__ output,
                          const Element* __restrict__ grad_output,
                          Element* __restrict__ grad_input) {
  const Vectors vectors(launch);
  EACH(index, Vectors::COUNT) {
    float square[Vectors::VECTOR], grad[Vectors::VECTOR];
    load(square, output + vectors.at(index), vectors.left(index));
    load(grad, grad_output + vectors.at(index), vectors.left(index));
    EACH(i, Vectors::VECTOR) grad[i] *= 2.f * fast_sqrt(square[i]);
    store(grad_input + vectors.at(index), grad, vectors.left(index));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_add_forward(LaunchRange launch, const float* __restrict__ residual,
                      const Element* __restrict__ value, const Element* __restrict__ gate,
                      float* __restrict__ output) {
  const TokenSlice slice(launch);
  float base[STEPS], v[STEPS], r[STEPS];
  load_steps(base, residual, slice, 0);
  load_steps(v, value, slice, 0);
  load_steps(r, gate, slice, 0);
#pragma unroll
  for (int i = 0; i < STEPS; ++i)
    if (slice.has(i)) output[slice.at(i)] = base[i] + sigmoid(r[i]) * v[i];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_add_backward(LaunchRange launch, const Element* __restrict__ value,
                       const Element* __restrict__ gate, const float* __restrict__ grad_output,
                       Element* __restrict__ grad_value, Element* __restrict__ grad_gate) {
  const TokenSlice slice(launch);
  float g[STEPS], v[STEPS], r[STEPS];
  load_steps(g, grad_output, slice, 0);
  load_steps(v, value, slice, 0);
  load_steps(r, gate, slice, 0);
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    if (!slice.has(i)) continue;
    const float sigmoid_gate = sigmoid(r[i]);
    grad_value[slice.at(i)] = to_element(g[i] * sigmoid_gate);
    grad_gate[slice.at(i)] = to_element(g[i] * sigmoid_gate * v[i] * (1.f - sigmoid_gate));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    swiglu_forward(LaunchRange launch, const Element* __restrict__ gate,
                   const Element* __restrict__ up, Element* __restrict__ output) {
  const Vectors vectors(launch);
  EACH(index, Vectors::COUNT) {
    float g[Vectors::VECTOR], u[Vectors::VECTOR];
    load(g, gate + vectors.at(index), vectors.left(index));
    load(u, up + vectors.at(index), vectors.left(index));
    EACH(i, Vectors::VECTOR) u[i] *= g[i] * sigmoid(g[i]);
    store(output + vectors.at(index), u, vectors.left(index));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    swiglu_backward(LaunchRange launch, const Element* __restrict__ gate,
                    const Element* __restrict__ up, const Element* __restrict__ grad_output,
                    Element* __restrict__ grad_gate, Element* __restrict__ grad_up) {
  const Vectors vectors(launch);
  EACH(index, Vectors::COUNT) {
    float g[Vectors::VECTOR], u[Vectors::VECTOR], grad[Vectors::VECTOR];
    load(g, gate + vectors.at(index), vectors.left(index));
    load(u, up + vectors.at(index), vectors.left(index));
    load(grad, grad_output + vectors.at(index), vectors.left(index));
    float by_gate[Vectors::VECTOR], by_up[Vectors::VECTOR];
    EACH(i, Vectors::VECTOR) {
      const float sigmoid_gate = sigmoid(g[i]);
      by_gate[i] = grad[i] * sigmoid_gate * u[i] * (1.f + g[i] * (1.f - sigmoid_gate));
      by_up[i] = grad[i] * sigmoid_gate * g[i];
    }
    store(grad_gate + vectors.at(index), by_gate, vectors.left(index));
    store(grad_up + vectors.at(index), by_up, vectors.left(index));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    dropout_forward(LaunchRange launch, const Element* __restrict__ input,
                    Element* __restrict__ output, const unsigned* __restrict__ seed,
                    unsigned drop_below, float scale) {
  const DropoutMask mask = {*seed, drop_below, scale};
  const Vectors vectors(launch);
  EACH(index, Vectors::COUNT) {
    float x[Vectors::VECTOR];
    load(x, input + vectors.at(index), vectors.left(index));
    EACH(i, Vectors::VECTOR) x[i] = mask.applied(x[i], vectors.at(index) + i);
    store(output + vectors.at(index), x, vectors.left(index));
  }
}
