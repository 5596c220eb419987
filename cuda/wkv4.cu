// Gated WKV-4, parallel over time. The formulas are in rwkvtrain/ops/reference.py.
//
// A block walks through its range tile by tile. Each thread reduces one chunk of the tile, the
// block scans the summaries, and each thread replays its chunk from the state that precedes it.
// Inputs are read once, a tile ahead. Forward saves the state at the start of each tile, and
// backward rebuilds the rest from it.
#include "tiles.cuh"

// The weighted sums over a stretch of time, divided by exp(max_exponent), and the stretch's log
// decay.
struct alignas(16) Sums {
  float numerator, denominator, max_exponent, decay;
};

// Backward's linear recurrence over a stretch of time.
// The gradient of (numerator, denominator) before it is `factor` times the gradient
// after it, plus these.
struct Adjoint {
  float numerator, denominator, factor;
};

struct Weights {
  float past, now;
};

constexpr float NO_EXPONENT = -1e38f;

// The exponents are subtracted first: that is exact, so the rounding of `max_exponent` cancels out.
__device__ inline Weights join_weights(const Sums& earlier, const Sums& later,
                                       float& max_exponent) {
  max_exponent = fmaxf(earlier.max_exponent + later.decay, later.max_exponent);
  return {fast_exp((earlier.max_exponent - max_exponent) + later.decay),
          fast_exp(later.max_exponent - max_exponent)};
}

__device__ inline Sums join(const Sums& earlier, const Sums& later) {
  float max_exponent;
  const Weights w = join_weights(earlier, later, max_exponent);
  return {w.past * earlier.numerator + w.now * later.numerator,
          w.past * earlier.denominator + w.now * later.denominator, max_exponent,
          earlier.decay + later.decay};
}

__device__ inline Adjoint join(const Adjoint& after, const Adjoint& before) {
  return {before.factor * after.numerator + before.numerator,
          before.factor * after.denominator + before.denominator, before.factor * after.factor};
}

__device__ inline Sums from_lane_before(const Sums& sums, int reach) {
  return {from_lane_before(sums.numerator, reach), from_lane_before(sums.denominator, reach),
          from_lane_before(sums.max_exponent, reach), from_lane_before(sums.decay, reach)};
}

__device__ inline Adjoint from_lane_before(const Adjoint& adjoint, int reach) {
  return {from_lane_before(adjoint.numerator, reach), from_lane_before(adjoint.denominator, reach),
          from_lane_before(adjoint.factor, reach)};
}

// The weights of the past sums and of the current token in an output.
__device__ inline Weights output_weights(const Sums& past, float k, float u) {
  const float exponent_gap = (k - past.max_exponent) + u;
  const float small = fast_exp(-fabsf(exponent_gap));
  const Weights w = exponent_gap > 0.f ? Weights{small, 1.f} : Weights{1.f, small};
  const float scale = reciprocal(w.past * past.denominator + w.now);
  return {w.past * scale, w.now * scale};
}

// In fp32, padding rows would take backward past 48 KiB of shared memory.
using Tile = Staged<Element, sizeof(Element) == 2>;

// A thread's steps. One past the end has no weight and no decay, so it needs no branch.
struct Chunk {
  Tile &keys, &values;
  float w;
  int steps;

  __device__ Sums token(int i) const {
    const float k = to_float(keys.column(i)), v = to_float(values.column(i));
    return {v, 1.f, i < steps ? k : NO_EXPONENT, i < steps ? w : 0.f};
  }

  // With the largest exponent found first, each step needs one exponential and waits for no other.
  __device__ Sums reduced() const {
    Sums sums = {0.f, 0.f, NO_EXPONENT, 0.f};
    float decay_after[STEPS];
#pragma unroll
    for (int i = STEPS - 1; i >= 0; --i) {
      decay_after[i] = sums.decay;
      sums.max_exponent = fmaxf(sums.max_exponent, token(i).max_exponent + sums.decay);
      sums.decay += token(i).decay;
    }
    EACH(i, STEPS) {
      const float weight = fast_exp((token(i).max_exponent - sums.max_exponent) + decay_after[i]);
      sums.numerator += weight * token(i).numerator;
      sums.denominator += weight;
    }
    return sums;
  }
};

__device__ inline Sums load_sums(const float* from, const TileIndex& where, int index, int count) {
  const float* at = from + where.in_row(3 * index, 3 * count);
  return {at[0], at[where.channels], at[2 * where.channels], 0.f};
}

__device__ inline void store_sums(float* to, const TileIndex& where, int index, int count,
                                  Sums sums) {
  if (!where.live || threadIdx.y != 0) return;
  float* at = to + where.in_row(3 * index, 3 * count);
  at[0] = sums.numerator;
  at[where.channels] = sums.denominator;
  at[2 * where.channels] = sums.max_exponent;
}

extern "C" __global__ void __launch_bounds__(LANES* CHUNKS, 2)
    wkv4_forward(LaunchRange launch, const float* first_state, float* state,
                 float* __restrict__ saved, const float* __restrict__ decay,
                 const float* __restrict__ bonus, const Element* __restrict__ key,
                 const Element* __restrict__ value, const Element* __restrict__ gate,
                 Element* __restrict__ output) {
  __shared__ Tile keys, values, gates;  // the output leaves through `gates`
  __shared__ ScanBuffer<Sums> buffer;
  const TileIndex where(launch);
  if (where.length <= 0) return;
  const float w = decay[where.channel], u = bonus[where.channel];
  const int tiles = ceil_div(where.length, TILE), saved_tiles = ceil_div(launch.length, TILE);
  const float* before = launch.start == 0 ? first_state : state;
  Sums carried = before ? load_sums(before, where, 0, 1) : Sums{0.f, 0.f, NO_EXPONENT, 0.f};

  Rows<Element> next_keys, next_values, next_gates;
  const auto fetch = [&](int begin) {
    next_keys.fetch(key, where, begin);
    next_values.fetch(value, where, begin);
    next_gates.fetch(gate, where, begin);
  };
  fetch(threadIdx.y * STEPS);

  for (int tile = 0; tile < tiles; ++tile) {
    const int begin = tile * TILE + threadIdx.y * STEPS;
    keys.put(next_keys);
    values.put(next_values);
    gates.put(next_gates);
    fetch(begin + TILE);
    store_sums(saved, where, tile, saved_tiles, carried);
    __syncwarp();  // rows written

    const Chunk chunk = {keys, values, w, where.length - begin};
    const auto scanned = scan(carried, chunk.reduced(), threadIdx.y, buffer);
    carried = scanned.total;
    Sums past = scanned.before;
    EACH(i, STEPS) {
      const Sums token = chunk.token(i);
      const Weights weights = output_weights(past, token.max_exponent, u);
      const float average = weights.past * past.numerator + weights.now * token.numerator;
      gates.column(i) = to_element(sigmoid(to_float(gates.column(i))) * average);
      past = join(past, token);
    }
    __syncwarp();  // columns written
    gates.rows().write(output, where, begin);
  }
  store_sums(state, where, 0, 1, carried);
}

// Two blocks share an SM, unless the rows in flight need more registers than that leaves.
constexpr int BACKWARD_BLOCKS = ALIGNED && sizeof(Element) == 2 ? 2 : 1;

// Gradients are taken with respect to the scaled sums, so no factor exceeds one and they need
// no exponent of their own.
extern "C" __global__ void __launch_bounds__(LANES * CHUNKS, BACKWARD_BLOCKS)
    wkv4_backward(LaunchRange launch, const float* grad_last, float* grad_state,
                  const float* __restrict__ saved, const float* __restrict__ decay,
                  const float* __restrict__ bonus, const Element* __restrict__ key,
                  const Element* __restrict__ value, const Element* __restrict__ gate,
                  const Element* __restrict__ grad_output, float* __restrict__ grad_decay,
                  float* __restrict__ grad_bonus, Element* __restrict__ grad_key,
                  Element* __restrict__ grad_value, Element* __restrict__ grad_gate) {
  __shared__ Tile keys, values, gates, grads;  // each gradient leaves through its input's tile
  __shared__ ScanBuffer<Sums> sums_buffer;
  __shared__ ScanBuffer<Adjoint> adjoint_buffer;
  const TileIndex where(launch);
  if (where.length <= 0) return;
  const float w = decay[where.channel], u = bonus[where.channel];
  const int tiles = ceil_div(where.length, TILE), saved_tiles = ceil_div(launch.length, TILE);
  const float* later = where.ends_sequence ? grad_last : grad_state;
  const Sums incoming = later ? load_sums(later, where, 0, 1) : Sums{};
  Adjoint carried = {incoming.numerator, incoming.denominator, 0.f};
  float grad_w = 0.f, grad_u = 0.f;

  Rows<Element> next_keys, next_values, next_gates, next_grads;
  const auto fetch = [&](int begin) {
    next_keys.fetch(key, where, begin);
    next_values.fetch(value, where, begin);
    next_gates.fetch(gate, where, begin);
    next_grads.fetch(grad_output, where, begin);
  };
  fetch((tiles - 1) * TILE + threadIdx.y * STEPS);

  for (int tile = tiles - 1; tile >= 0; --tile) {
    const int begin = tile * TILE + threadIdx.y * STEPS;
    const Sums start = load_sums(saved, where, tile, saved_tiles);
    keys.put(next_keys);
    values.put(next_values);
    gates.put(next_gates);
    grads.put(next_grads);
    if (tile > 0) fetch(begin - TILE);
    __syncwarp();  // rows written

    const Chunk chunk = {keys, values, w, where.length - begin};
    const Sums reduced = chunk.reduced();
    const auto sums = scan(start, reduced, threadIdx.y, sums_buffer);

    // The decay's gradient is linear in the adjoint from after the chunk. What the chunk's own
    // steps add is summed here, by the derivatives of the sums, so that no step's sums need be
    // kept.
    Sums past = sums.before;
    Adjoint chunk_adjoint = {0.f, 0.f, 1.f};
    Weights steps[STEPS], grad_weights[STEPS];
    float averages[STEPS];
    float d_numerator_d_w = 0.f, d_denominator_d_w = 0.f;
    EACH(i, STEPS) {
      const Sums token = chunk.token(i);
      const Weights weights = output_weights(past, token.max_exponent, u);
      const float average = weights.past * past.numerator + weights.now * token.numerator;
      const float sigmoid_gate = sigmoid(to_float(gates.column(i)));
      const float grad_average = to_float(grads.column(i)) * sigmoid_gate;
      gates.column(i) = to_element(grad_average * average * (1.f - sigmoid_gate));
      averages[i] = average;
      grad_weights[i] = {grad_average * weights.past, grad_average * weights.now};
      grad_u += grad_weights[i].now * (token.numerator - average);

      float max_exponent;
      steps[i] = join_weights(past, token, max_exponent);
      const Adjoint adjoint = {grad_weights[i].past, -grad_average * average * weights.past,
                               steps[i].past};
      chunk_adjoint = join(adjoint, chunk_adjoint);
      grad_w += adjoint.numerator * d_numerator_d_w + adjoint.denominator * d_denominator_d_w;
      if (i < chunk.steps) {
        d_numerator_d_w = adjoint.factor * (d_numerator_d_w + past.numerator);
        d_denominator_d_w = adjoint.factor * (d_denominator_d_w + past.denominator);
      }
      past = join(past, token);
    }
    // The product of the steps' factors, with one rounding instead of one per step.
    chunk_adjoint.factor =
        fast_exp((sums.before.max_exponent - sums.through.max_exponent) + reduced.decay);
    // The scan and the replay round `max_exponent` differently; this converts between their scales.
    const Adjoint rescale = {0.f, 0.f, fast_exp(past.max_exponent - sums.through.max_exponent)};
    const auto adjoint_scan =
        scan(carried, chunk_adjoint, CHUNKS - 1 - threadIdx.y, adjoint_buffer);
    carried = adjoint_scan.total;

    Adjoint after = join(adjoint_scan.before, rescale);
    grad_w += after.numerator * d_numerator_d_w + after.denominator * d_denominator_d_w;
#pragma unroll
    for (int i = STEPS - 1; i >= 0; --i) {
      const float v = to_float(values.column(i)), direct = grad_weights[i].now;
      const float through_sums = v * after.numerator + after.denominator;
      values.column(i) = to_element(direct + steps[i].now * after.numerator);
      keys.column(i) = to_element(direct * (v - averages[i]) + steps[i].now * through_sums);
      const float to_past = grad_weights[i].past;
      after = join(after, Adjoint{to_past, -to_past * averages[i], steps[i].past});
    }
    __syncwarp();  // columns written
    keys.rows().write(grad_key, where, begin);
    values.rows().write(grad_value, where, begin);
    gates.rows().write(grad_gate, where, begin);
  }

  const Sums first = load_sums(saved, where, 0, saved_tiles);
  const float grad_max_exponent =
      first.numerator * carried.numerator + first.denominator * carried.denominator;
  store_sums(grad_state, where, 0, 1,
             {carried.numerator, carried.denominator, grad_max_exponent, 0.f});

  // With factors of one, the scan adds up the chunks in a fixed order.
  const Adjoint totals =
      scan(Adjoint{}, Adjoint{grad_w, grad_u, 1.f}, threadIdx.y, adjoint_buffer).total;
  if (!where.live || threadIdx.y != 0) return;
  const long long at = where.in_row(0, 1);
  grad_decay[at] = totals.numerator + (where.ends_sequence ? 0.f : grad_decay[at]);
  grad_bonus[at] = totals.denominator + (where.ends_sequence ? 0.f : grad_bonus[at]);
}
