// SpikeGPT's leaky integrate-and-fire neuron, with the gate before it. The formulas are in
// rwkvtrain/ops/reference.py.
//
// The reset makes forward sequential, so only that part runs on one thread per channel, from
// shared memory; the whole block loads, gates and stores, and the next tile is in flight meanwhile.
// Forward saves the membrane every STEPS steps. Given those, backward is a linear recurrence, and
// runs parallel over time like WKV.
#include "tiles.cuh"

constexpr float PI = 3.14159265358979f;

// Backward's linear recurrence over a stretch of time: the membrane's gradient before it is
// `factor` times the one after it, plus `membrane`.
struct alignas(8) Adjoint {
  float membrane, factor;
};

__device__ inline Adjoint join(const Adjoint& after, const Adjoint& before) {
  return {before.factor * after.membrane + before.membrane, before.factor * after.factor};
}

__device__ inline Adjoint from_lane_before(const Adjoint& adjoint, int reach) {
  return {from_lane_before(adjoint.membrane, reach), from_lane_before(adjoint.factor, reach)};
}

__device__ inline float charge(float membrane, float input) {
  return membrane + (input - membrane) * 0.5f;
}

__device__ inline float fire(float charged) { return charged >= 1.f ? 1.f : 0.f; }

// As `charged * (1 - fire(charged))`, infinities included, in a shorter chain of instructions.
__device__ inline float reset(float charged) { return charged >= 1.f ? charged * 0.f : charged; }

// Never fused with the subtraction that follows, so that forward and its replay agree.
__device__ inline float gated(float value, float sigmoid_gate) {
  return __fmul_rn(value, sigmoid_gate);
}

using Fp32Rows = Rows<float>;

// A thread's part of a tile's currents, in vectors that match those of the fp32 tile.
template <bool GATED>
struct Currents {
  Vector<Element, Fp32Rows::VECTOR> values[Fp32Rows::COUNT], gates[Fp32Rows::COUNT];

  __device__ void fetch(const Element* value, const Element* gate, const TileIndex& where,
                        int begin) {
    EACH(index, Fp32Rows::COUNT) {
      const int step = begin + Fp32Rows::step(index), left = where.left(step, Fp32Rows::lane());
      const long long at = where.in_tile(step, Fp32Rows::lane());
      values[index] = read_vector<Fp32Rows::VECTOR>(value + at, left);
      if (GATED) gates[index] = read_vector<Fp32Rows::VECTOR>(gate + at, left);
    }
  }

  __device__ Fp32Rows rows() const {
    Fp32Rows rows;
    EACH(index, Fp32Rows::COUNT) {
      float current[Fp32Rows::VECTOR], gate[Fp32Rows::VECTOR];
      from_vector(current, values[index]);
      if (GATED) {
        from_vector(gate, gates[index]);
        EACH(i, Fp32Rows::VECTOR) current[i] = gated(current[i], sigmoid(gate[i]));
      }
      rows.vectors[index] = to_vector<float>(current);
    }
    return rows;
  }
};

// Turns one channel's currents into charges, and returns the membrane after `steps` of them.
// `saved` is where the membrane before the first goes.
__device__ inline float run_neuron(Staged<float>& tile, float membrane, int steps, float* saved,
                                   int channels) {
  const int lane = threadIdx.x;
  float next[STEPS];
  EACH(i, STEPS) next[i] = tile.cells[0][i][lane];
#pragma unroll 2
  for (int chunk = 0; chunk < ceil_div(steps, STEPS); ++chunk) {
    saved[chunk * channels] = membrane;
    EACH(i, STEPS) {
      const float charged = charge(membrane, next[i]);
      next[i] = tile.cells[(chunk + 1) % CHUNKS][i][lane];  // early, so that no step waits for it
      tile.cells[chunk][i][lane] = charged;
      membrane = reset(charged);
    }
  }
  return reset(tile.cells[(steps - 1) / STEPS][(steps - 1) % STEPS][lane]);
}

__device__ inline void write_spikes(Element* spikes, const Fp32Rows& charges,
                                    const TileIndex& where, int begin) {
  EACH(index, Fp32Rows::COUNT) {
    float charged[Fp32Rows::VECTOR], fired[Fp32Rows::VECTOR];
    from_vector(charged, charges.vectors[index]);
    // A charge that has overflowed gives NaN, where a spike alone would hide it.
    EACH(i, Fp32Rows::VECTOR) fired[i] = fire(charged[i]) + 0.f * charged[i];
    const int step = begin + Fp32Rows::step(index), lane = Fp32Rows::lane();
    store(spikes + where.in_tile(step, lane), fired, where.left(step, lane));
  }
}

template <bool GATED>
__device__ inline void forward(LaunchRange launch, const float* first_state, float* state,
                               float* __restrict__ saved, const Element* __restrict__ value,
                               const Element* __restrict__ gate, Element* __restrict__ spikes,
                               Staged<float>& staged) {
  const TileIndex where(launch);
  if (where.length <= 0) return;
  const int chunks = ceil_div(launch.length, STEPS);  // that `saved` has room for
  const bool runs_neuron = threadIdx.y == 0 && where.live;
  const float* before = launch.start == 0 ? first_state : state;
  float membrane = runs_neuron && before ? before[where.in_row(0, 1)] : 0.f;
  Currents<GATED> currents;
  currents.fetch(value, gate, where, threadIdx.y * STEPS);

  for (int start = 0; start < where.length; start += TILE) {
    const int begin = start + threadIdx.y * STEPS;
    staged.put(currents.rows());
    currents.fetch(value, gate, where, begin + TILE);
    __syncthreads();  // currents written
    if (runs_neuron) {
      float* saved_here = saved + where.in_row(start / STEPS, chunks);
      const int steps = min(TILE, where.length - start);
      membrane = run_neuron(staged, membrane, steps, saved_here, launch.channels);
    }
    __syncthreads();  // charges written

    write_spikes(spikes, staged.rows(), where, begin);
  }
  if (runs_neuron) state[where.in_row(0, 1)] = membrane;
}

// The gradients of `value` and `gate` leave through the tiles that those came by.
struct BackwardMemory {
  Staged<Element> value, gate, grad;
  ScanBuffer<Adjoint> buffer;
};

template <bool GATED>
__device__ inline void backward(LaunchRange launch, const float* grad_last, float* grad_state,
                                const float* __restrict__ saved, const Element* __restrict__ value,
                                const Element* __restrict__ gate,
                                const Element* __restrict__ grad_output,
                                Element* __restrict__ grad_value, Element* __restrict__ grad_gate,
                                BackwardMemory& staged) {
  const TileIndex where(launch);
  if (where.length <= 0) return;
  const int chunks = ceil_div(launch.length, STEPS);  // that `saved` has room for
  const float* later = where.ends_sequence ? grad_last : grad_state;
  Adjoint carried = {later ? later[where.in_row(0, 1)] : 0.f, 0.f};

  Rows<Element> values, gates, grads;
  float first_membrane;
  const auto fetch = [&](int begin) {
    values.fetch(value, where, begin);
    if (GATED) gates.fetch(gate, where, begin);
    grads.fetch(grad_output, where, begin);
    first_membrane = where.has(begin) ? saved[where.in_row(begin / STEPS, chunks)] : 0.f;
  };
  int begin = (where.length - 1) / TILE * TILE + threadIdx.y * STEPS;
  fetch(begin);

  for (; begin >= 0; begin -= TILE) {
    float membrane = first_membrane;
    staged.value.put(values);
    if (GATED) staged.gate.put(gates);
    staged.grad.put(grads);
    if (begin >= TILE) fetch(begin - TILE);
    __syncwarp();  // rows written

    float current[STEPS], sigmoid_gate[STEPS];
    Adjoint adjoints[STEPS], chunk_adjoint = {0.f, 1.f};
    EACH(i, STEPS) {
      current[i] = to_float(staged.value.column(i));
      if (GATED) {
        sigmoid_gate[i] = sigmoid(to_float(staged.gate.column(i)));
        current[i] = gated(current[i], sigmoid_gate[i]);
      }
      const float charged = charge(membrane, current[i]);
      const float z = PI * (charged - 1.f), surrogate = reciprocal(1.f + z * z);
      const float factor = 0.5f * (1.f - fire(charged) - charged * surrogate);
      // A step past the end has a zero gradient, and must pass the state's gradient on.
      adjoints[i] = {0.5f * to_float(staged.grad.column(i)) * surrogate,
                     begin + i < where.length ? factor : 1.f};
      chunk_adjoint = join(adjoints[i], chunk_adjoint);
      membrane = reset(charged);
    }
    const auto adjoint_scan = scan(carried, chunk_adjoint, CHUNKS - 1 - threadIdx.y, staged.buffer);
    carried = adjoint_scan.total;

    // The current and the previous membrane each make half the charge: their gradients are equal.
    Adjoint after = adjoint_scan.before;
#pragma unroll
    for (int i = STEPS - 1; i >= 0; --i) {
      after = join(after, adjoints[i]);
      staged.value.column(i) =
          to_element(GATED ? after.membrane * sigmoid_gate[i] : after.membrane);
      if (GATED)
        staged.gate.column(i) = to_element(after.membrane * current[i] * (1.f - sigmoid_gate[i]));
    }
    __syncwarp();  // columns written
    staged.value.rows().write(grad_value, where, begin);
    if (GATED) staged.gate.rows().write(grad_gate, where, begin);
  }
  if (where.live && threadIdx.y == 0) grad_state[where.in_row(0, 1)] = carried.membrane;
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    lif_forward(LaunchRange launch, const float* first_state, float* state, float* saved,
                const Element* current, Element* spikes) {
  __shared__ Staged<float> staged;
  forward<false>(launch, first_state, state, saved, current, nullptr, spikes, staged);
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    gated_lif_forward(LaunchRange launch, const float* first_state, float* state, float* saved,
                      const Element* value, const Element* gate, Element* spikes) {
  __shared__ Staged<float> staged;
  forward<true>(launch, first_state, state, saved, value, gate, spikes, staged);
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    lif_backward(LaunchRange launch, const float* grad_last, float* grad_state, const float* saved,
                 const Element* current, const Element* grad_output, Element* grad_current) {
  __shared__ BackwardMemory staged;
  backward<false>(launch, grad_last, grad_state, saved, current, nullptr, grad_output, grad_current,
                  nullptr, staged);
}

extern "C" __global__ void __launch_bounds__(LANES* CHUNKS)
    gated_lif_backward(LaunchRange launch, const float* grad_last, float* grad_state,
                       const float* saved, const Element* value, const Element* gate,
                       const Element* grad_output, Element* grad_value, Element* grad_gate) {
  __shared__ BackwardMemory staged;
  backward<true>(launch, grad_last, grad_state, saved, value, gate, grad_output, grad_value,
                 grad_gate, staged);
}
