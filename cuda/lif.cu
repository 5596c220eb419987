// SpikeGPT's leaky integrate-and-fire neuron, with the gate before it and the residual addition
// after it. The formulas are in rwkvtrain/ops/reference.py.
//
// The reset makes forward sequential, so only that part runs on one thread per channel, from
// shared memory; the whole block loads, gates and stores, and the next tile is in flight meanwhile.
// Forward saves the membrane every STEPS steps. Given those, backward is a linear recurrence, and
// runs parallel over time like WKV.
#include "tiles.cuh"

constexpr float PI = 3.14159265358979f;

// The membrane's gradient before a stretch is `factor` times the one after it, plus `membrane`.
struct alignas(8) Pull {
  float membrane, factor;
};

__device__ inline Pull join(const Pull& after, const Pull& before) {
  return {before.factor * after.membrane + before.membrane, before.factor * after.factor};
}

__device__ inline Pull from_lane_before(const Pull& pull, int reach) {
  return {from_lane_before(pull.membrane, reach), from_lane_before(pull.factor, reach)};
}

__device__ inline float charge(float membrane, float input) {
  return membrane + (input - membrane) * 0.5f;
}

__device__ inline float fire(float charged) { return charged >= 1.f ? 1.f : 0.f; }

// As `charged * (1 - fire(charged))`, infinities included, in a shorter chain of instructions.
__device__ inline float reset(float charged) { return charged >= 1.f ? charged * 0.f : charged; }

// Never fused with the subtraction that follows, so that forward and its replay agree.
__device__ inline float gated(float value, float open) { return __fmul_rn(value, open); }

// A thread's part of a tile's currents, in packs that match those of the fp32 stream.
template <bool GATED>
struct Currents {
  using Wide = Rows<float>;
  Pack<Element, Wide::PACK> values[Wide::COUNT], gates[Wide::COUNT];

  __device__ void fetch(const Element* value, const Element* gate, const Place& place, int begin) {
    EACH(index, Wide::COUNT) {
      const int step = begin + Wide::step(index), left = place.left(step, Wide::lane());
      const long long at = place.in_tile(step, Wide::lane());
      values[index] = read_pack<Wide::PACK>(value + at, left);
      if (GATED) gates[index] = read_pack<Wide::PACK>(gate + at, left);
    }
  }

  __device__ Wide rows() const {
    Wide rows;
    EACH(index, Wide::COUNT) {
      float current[Wide::PACK], gate[Wide::PACK];
      unpack(current, values[index]);
      if (GATED) {
        unpack(gate, gates[index]);
        EACH(i, Wide::PACK) current[i] = gated(current[i], sigmoid(gate[i]));
      }
      rows.packs[index] = packed<float>(current);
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

template <bool GATED>
__device__ inline void forward(Span span, const float* first_state, float* state,
                               float* __restrict__ saved, const float* __restrict__ stream,
                               const Element* __restrict__ value, const Element* __restrict__ gate,
                               float* __restrict__ output, Staged<float>& staged) {
  using Wide = Rows<float>;
  const Place place(span);
  const int chunks = ceil_div(span.length, STEPS);
  const bool runs_neuron = threadIdx.y == 0 && place.live;
  const float* before = span.start == 0 ? first_state : state;
  float membrane = runs_neuron && before ? before[place.in_row(0, 1)] : 0.f;
  Currents<GATED> currents;
  currents.fetch(value, gate, place, threadIdx.y * STEPS);

  for (int start = 0; start < span.length; start += TILE) {
    const int begin = start + threadIdx.y * STEPS;
    Wide sums;
    sums.fetch(stream, place, begin);
    staged.put(currents.rows());
    currents.fetch(value, gate, place, begin + TILE);
    __syncthreads();  // currents written
    if (runs_neuron) {
      float* saved_here = saved + place.in_row(start / STEPS, chunks);
      const int steps = min(TILE, span.length - start);
      membrane = run_neuron(staged, membrane, steps, saved_here, span.channels);
    }
    __syncthreads();  // charges written

    const Wide charges = staged.rows();
    EACH(index, Wide::COUNT) {
      float sum[Wide::PACK], charged[Wide::PACK];
      unpack(sum, sums.packs[index]);
      unpack(charged, charges.packs[index]);
      EACH(i, Wide::PACK) sum[i] += fire(charged[i]);
      sums.packs[index] = packed<float>(sum);
    }
    sums.write(output, place, begin);
  }
  if (runs_neuron) state[place.in_row(0, 1)] = membrane;
}

// The gradients of `value` and `gate` leave through the tiles that those came by.
struct BackwardMemory {
  Staged<Element> value, gate;
  Staged<float> grad;
  Board<Pull> board;
};

template <bool GATED>
__device__ inline void backward(Span span, const float* grad_last, float* grad_state,
                                const float* __restrict__ saved, const Element* __restrict__ value,
                                const Element* __restrict__ gate,
                                const float* __restrict__ grad_output,
                                Element* __restrict__ grad_value, Element* __restrict__ grad_gate,
                                BackwardMemory& staged) {
  const Place place(span);
  const int chunks = ceil_div(span.length, STEPS);
  const float* later = span.ends_text() ? grad_last : grad_state;
  Pull carried = {later ? later[place.in_row(0, 1)] : 0.f, 0.f};

  Rows<Element> values, gates;
  Rows<float> grads;
  float first_membrane;
  const auto fetch = [&](int begin) {
    values.fetch(value, place, begin);
    if (GATED) gates.fetch(gate, place, begin);
    grads.fetch(grad_output, place, begin);
    first_membrane = place.has(begin) ? saved[place.in_row(begin / STEPS, chunks)] : 0.f;
  };
  int begin = (span.length - 1) / TILE * TILE + threadIdx.y * STEPS;
  fetch(begin);

  for (; begin >= 0; begin -= TILE) {
    float membrane = first_membrane;
    staged.value.put(values);
    if (GATED) staged.gate.put(gates);
    staged.grad.put(grads);
    if (begin >= TILE) fetch(begin - TILE);
    __syncwarp();  // rows written

    float current[STEPS], open[STEPS];
    Pull pulls[STEPS], chunk_pull = {0.f, 1.f};
    EACH(i, STEPS) {
      current[i] = widen(staged.value.column(i));
      if (GATED) {
        open[i] = sigmoid(widen(staged.gate.column(i)));
        current[i] = gated(current[i], open[i]);
      }
      const float charged = charge(membrane, current[i]);
      const float z = PI * (charged - 1.f), slope = reciprocal(1.f + z * z);
      const float factor = 0.5f * (1.f - fire(charged) - charged * slope);
      // A step past the end has a zero gradient, and must pass the state's gradient on.
      pulls[i] = {0.5f * staged.grad.column(i) * slope, begin + i < span.length ? factor : 1.f};
      chunk_pull = join(pulls[i], chunk_pull);
      membrane = reset(charged);
    }
    const auto pulled = scan(carried, chunk_pull, CHUNKS - 1 - threadIdx.y, staged.board);
    carried = pulled.total;

    // The current and the previous membrane each make half the charge: their gradients are equal.
    Pull after = pulled.before;
#pragma unroll
    for (int i = STEPS - 1; i >= 0; --i) {
      after = join(after, pulls[i]);
      staged.value.column(i) = narrow(GATED ? after.membrane * open[i] : after.membrane);
      if (GATED) staged.gate.column(i) = narrow(after.membrane * current[i] * (1.f - open[i]));
    }
    __syncwarp();  // columns written
    staged.value.rows().write(grad_value, place, begin);
    if (GATED) staged.gate.rows().write(grad_gate, place, begin);
  }
  if (place.live && threadIdx.y == 0) grad_state[place.in_row(0, 1)] = carried.membrane;
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    lif_forward(Span span, const float* first_state, float* state, float* saved,
                const float* stream, const Element* current, float* output) {
  __shared__ Staged<float> staged;
  forward<false>(span, first_state, state, saved, stream, current, nullptr, output, staged);
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    gated_lif_forward(Span span, const float* first_state, float* state, float* saved,
                      const float* stream, const Element* value, const Element* gate,
                      float* output) {
  __shared__ Staged<float> staged;
  forward<true>(span, first_state, state, saved, stream, value, gate, output, staged);
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    lif_backward(Span span, const float* grad_last, float* grad_state, const float* saved,
                 const Element* current, const float* grad_output, Element* grad_current) {
  __shared__ BackwardMemory staged;
  backward<false>(span, grad_last, grad_state, saved, current, nullptr, grad_output, grad_current,
                  nullptr, staged);
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    gated_lif_backward(Span span, const float* grad_last, float* grad_state, const float* saved,
                       const Element* value, const Element* gate, const float* grad_output,
                       Element* grad_value, Element* grad_gate) {
  __shared__ BackwardMemory staged;
  backward<true>(span, grad_last, grad_state, saved, value, gate, grad_output, grad_value,
                 grad_gate, staged);
}
