// SpikeGPT's leaky integrate-and-fire neuron, with the gate before it and the residual addition
// after it. The formulas are in rwkvtrain/ops/reference.py.
//
// The reset makes forward sequential, so only that part runs on one thread per channel, from
// shared memory; the whole block loads, gates and stores. Forward saves the membrane every STEPS
// steps. Given those, backward is a linear recurrence, and runs parallel over time like WKV.
#include "common.cuh"

constexpr float PI = 3.14159265358979f;

// The membrane's gradient before a stretch is `factor` times the one after it, plus `membrane`.
struct Pull {
  float membrane, factor;
};

__device__ inline Pull join(const Pull& after, const Pull& before) {
  return {before.factor * after.membrane + before.membrane, before.factor * after.factor};
}

__device__ inline float charge(float membrane, float input) {
  return membrane + (input - membrane) * 0.5f;
}

__device__ inline float fire(float charged) { return charged >= 1.f ? 1.f : 0.f; }

template <bool GATED>
__device__ inline void load_currents(float (&current)[STEPS], float (&open)[STEPS],
                                     const Element* __restrict__ value,
                                     const Element* __restrict__ gate, const Place& place,
                                     int begin) {
  load_steps(current, value, place, begin);
  if (!GATED) return;
  load_steps(open, gate, place, begin);
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    open[i] = sigmoid(open[i]);
    current[i] = __fmul_rn(current[i], open[i]);  // never fused, so that every replay agrees
  }
}

template <bool GATED>
__device__ inline void forward(Span span, float* state, float* __restrict__ saved,
                               const float* __restrict__ stream, const Element* __restrict__ value,
                               const Element* __restrict__ gate, float* __restrict__ output,
                               float (&currents)[STEPS][CHUNKS][LANES],
                               float (&starts)[CHUNKS][LANES]) {
  const Place place(span);
  const int chunks = ceil_div(span.length, STEPS), lane = threadIdx.x;
  float carried = threadIdx.y == 0 && place.live ? state[place.in_row(0, 1)] : 0.f;

  for (int tile = 0; tile < ceil_div(span.length, TILE); ++tile) {
    const int begin = tile * TILE + threadIdx.y * STEPS;
    float x[STEPS], open[STEPS], base[STEPS];
    load_steps(base, stream, place, begin);
    load_currents<GATED>(x, open, value, gate, place, begin);
#pragma unroll
    for (int i = 0; i < STEPS; ++i) currents[i][threadIdx.y][lane] = x[i];
    __syncthreads();  // currents written
    if (threadIdx.y == 0)
#pragma unroll 4
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        starts[chunk][lane] = carried;
#pragma unroll
        for (int i = 0; i < STEPS; ++i) {
          const float charged = charge(carried, currents[i][chunk][lane]);
          if (place.has(begin + chunk * STEPS + i)) carried = charged * (1.f - fire(charged));
        }
      }
    __syncthreads();  // starts written

    float membrane = starts[threadIdx.y][lane];
    if (place.has(begin)) saved[place.in_row(begin / STEPS, chunks)] = membrane;
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      const float charged = charge(membrane, x[i]), spike = fire(charged);
      if (place.has(begin + i)) output[place.at(begin + i)] = base[i] + spike;
      membrane = charged * (1.f - spike);
    }
  }
  if (place.live && threadIdx.y == 0) state[place.in_row(0, 1)] = carried;
}

template <bool GATED>
__device__ inline void backward(Span span, float* grad_state, const float* __restrict__ saved,
                                const Element* __restrict__ value, const Element* __restrict__ gate,
                                const float* __restrict__ grad_output,
                                Element* __restrict__ grad_value, Element* __restrict__ grad_gate,
                                Board<Pull>& board) {
  const Place place(span);
  const int chunks = ceil_div(span.length, STEPS);
  Pull carried = {grad_state[place.in_row(0, 1)], 0.f};

  for (int tile = ceil_div(span.length, TILE) - 1; tile >= 0; --tile) {
    const int begin = tile * TILE + threadIdx.y * STEPS;
    float x[STEPS], open[STEPS], g[STEPS];
    load_steps(g, grad_output, place, begin);
    load_currents<GATED>(x, open, value, gate, place, begin);
    float membrane = place.has(begin) ? saved[place.in_row(begin / STEPS, chunks)] : 0.f;

    Pull pulls[STEPS] = {}, chunk_pull = {0.f, 1.f};
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      if (!place.has(begin + i)) continue;
      const float charged = charge(membrane, x[i]), spike = fire(charged);
      const float z = PI * (charged - 1.f), slope = __fdividef(1.f, 1.f + z * z);
      pulls[i] = {0.5f * g[i] * slope, 0.5f * (1.f - spike - charged * slope)};
      chunk_pull = join(pulls[i], chunk_pull);
      membrane = charged * (1.f - spike);
    }
    const auto pulled = scan(carried, chunk_pull, CHUNKS - 1 - threadIdx.y, board);
    carried = pulled.total;

    // The current and the previous membrane each make half the charge: their gradients are equal.
    Pull after = pulled.before;
#pragma unroll
    for (int i = STEPS - 1; i >= 0; --i) {
      if (!place.has(begin + i)) continue;
      after = join(after, pulls[i]);
      grad_value[place.at(begin + i)] = narrow(GATED ? after.membrane * open[i] : after.membrane);
      if (GATED) grad_gate[place.at(begin + i)] = narrow(after.membrane * x[i] * (1.f - open[i]));
    }
  }
  if (place.live && threadIdx.y == 0) grad_state[place.in_row(0, 1)] = carried.membrane;
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    lif_forward(Span span, float* state, float* saved, const float* stream, const Element* current,
                float* output) {
  __shared__ float currents[STEPS][CHUNKS][LANES], starts[CHUNKS][LANES];
  forward<false>(span, state, saved, stream, current, nullptr, output, currents, starts);
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS, 2)
    gated_lif_forward(Span span, float* state, float* saved, const float* stream,
                      const Element* value, const Element* gate, float* output) {
  __shared__ float currents[STEPS][CHUNKS][LANES], starts[CHUNKS][LANES];
  forward<true>(span, state, saved, stream, value, gate, output, currents, starts);
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    lif_backward(Span span, float* grad_state, const float* saved, const Element* current,
                 const float* grad_output, Element* grad_current) {
  __shared__ Board<Pull> board;
  backward<false>(span, grad_state, saved, current, nullptr, grad_output, grad_current, nullptr,
                  board);
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    gated_lif_backward(Span span, float* grad_state, const float* saved, const Element* value,
                       const Element* gate, const float* grad_output, Element* grad_value,
                       Element* grad_gate) {
  __shared__ Board<Pull> board;
  backward<true>(span, grad_state, saved, value, gate, grad_output, grad_value, grad_gate, board);
}
