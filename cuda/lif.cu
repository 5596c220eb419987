// SpikeGPT's leaky integrate-and-fire neuron. The formulas are in rwkvtrain/ops/reference.py.
//
// The reset makes forward sequential: one thread per channel, with the next inputs in flight.
// It saves the membrane every STEPS steps. Given those, backward is a linear recurrence, and
// runs parallel over time like WKV.
#include "common.cuh"

constexpr int PREFETCH = 4 * STEPS;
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

extern "C" __global__ void __launch_bounds__(LANES)
    lif_forward(Span span, float* state, float* __restrict__ saved,
                const Element* __restrict__ input, Element* __restrict__ spikes) {
  const Place place(span);
  if (!place.live) return;
  const int chunks = ceil_div(span.length, STEPS);
  float membrane = state[place.in_row(0, 1)];
  float next[PREFETCH];
  load_steps(next, input, place, 0);

  for (int begin = 0; begin < span.length; begin += PREFETCH) {
    float x[PREFETCH];
#pragma unroll
    for (int i = 0; i < PREFETCH; ++i) x[i] = next[i];
    load_steps(next, input, place, begin + PREFETCH);
#pragma unroll
    for (int i = 0; i < PREFETCH; ++i) {
      if (!place.has(begin + i)) continue;
      if (i % STEPS == 0) saved[place.in_row((begin + i) / STEPS, chunks)] = membrane;
      const float charged = charge(membrane, x[i]), spike = fire(charged);
      spikes[place.at(begin + i)] = narrow(spike);
      membrane = charged * (1.f - spike);
    }
  }
  state[place.in_row(0, 1)] = membrane;
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    lif_backward(Span span, float* grad_state, const float* __restrict__ saved,
                 const Element* __restrict__ input, const Element* __restrict__ grad_spikes,
                 Element* __restrict__ grad_input) {
  __shared__ Board<Pull> board;
  const Place place(span);
  const int chunks = ceil_div(span.length, STEPS);
  Pull carried = {grad_state[place.in_row(0, 1)], 0.f};

  for (int tile = ceil_div(span.length, TILE) - 1; tile >= 0; --tile) {
    const int begin = tile * TILE + threadIdx.y * STEPS;
    float x[STEPS], g[STEPS];
    load_steps(x, input, place, begin);
    load_steps(g, grad_spikes, place, begin);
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

    // The input and the previous membrane each make half the charge: their gradients are equal.
    Pull after = pulled.before;
#pragma unroll
    for (int i = STEPS - 1; i >= 0; --i) {
      if (!place.has(begin + i)) continue;
      after = join(after, pulls[i]);
      grad_input[place.at(begin + i)] = narrow(after.membrane);
    }
  }
  if (place.live && threadIdx.y == 0) grad_state[place.in_row(0, 1)] = carried.membrane;
}
