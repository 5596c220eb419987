// Gated WKV-4, parallel over time. The formulas are in rwkvtrain/ops/reference.py.
//
// A block walks through its span tile by tile. Each thread reduces one chunk of the tile, the
// block scans the summaries, and each thread replays its chunk from the state that precedes it.
// Inputs are read once, a tile ahead. Forward saves the state at the start of each tile, and
// backward rebuilds the rest from it.
#include "tiles.cuh"

// The weighted sums over a stretch of time, divided by exp(top), and the stretch's log decay.
struct alignas(16) Sums {
  float numerator, denominator, top, decay;
};

// The gradient of (numerator, denominator) before a stretch is `factor` times the gradient
// after it, plus these.
struct Pull {
  float numerator, denominator, factor;
};

struct Weights {
  float past, now;
};

constexpr float EMPTY_TOP = -1e38f;

// The exponents are subtracted first: that is exact, so the rounding of `top` cancels out.
__device__ inline Weights join_weights(const Sums& earlier, const Sums& later, float& top) {
  top = fmaxf(earlier.top + later.decay, later.top);
  return {quick_exp((earlier.top - top) + later.decay), quick_exp(later.top - top)};
}

__device__ inline Sums join(const Sums& earlier, const Sums& later) {
  float top;
  const Weights w = join_weights(earlier, later, top);
  return {w.past * earlier.numerator + w.now * later.numerator,
          w.past * earlier.denominator + w.now * later.denominator, top,
          earlier.decay + later.decay};
}

__device__ inline Pull join(const Pull& after, const Pull& before) {
  return {before.factor * after.numerator + before.numerator,
          before.factor * after.denominator + before.denominator, before.factor * after.factor};
}

__device__ inline Sums from_lane_before(const Sums& sums, int reach) {
  return {from_lane_before(sums.numerator, reach), from_lane_before(sums.denominator, reach),
          from_lane_before(sums.top, reach), from_lane_before(sums.decay, reach)};
}

__device__ inline Pull from_lane_before(const Pull& pull, int reach) {
  return {from_lane_before(pull.numerator, reach), from_lane_before(pull.denominator, reach),
          from_lane_before(pull.factor, reach)};
}

// The shares of the past sums and of the current token in an output.
__device__ inline Weights output_weights(const Sums& past, float k, float u) {
  const float lead = (k - past.top) + u;
  const float small = quick_exp(-fabsf(lead));
  const Weights w = lead > 0.f ? Weights{small, 1.f} : Weights{1.f, small};
  const float scale = reciprocal(w.past * past.denominator + w.now);
  return {w.past * scale, w.now * scale};
}

// In fp32, spare rows would take backward past 48 KiB of shared memory.
using Tile = Staged<Element, sizeof(Element) == 2>;

// A thread's steps. One past the end has no weight and no decay, so it needs no branch.
struct Chunk {
  Tile &keys, &values;
  float w;
  int steps;

  __device__ Sums token(int i) const {
    const float k = widen(keys.column(i)), v = widen(values.column(i));
    return {v, 1.f, i < steps ? k : EMPTY_TOP, i < steps ? w : 0.f};
  }

  // With the largest exponent found first, each step needs one exponential and waits for no other.
  __device__ Sums reduced() const {
    Sums sums = {0.f, 0.f, EMPTY_TOP, 0.f};
    float decay_after[STEPS];
#pragma unroll
    for (int i = STEPS - 1; i >= 0; --i) {
      decay_after[i] = sums.decay;
      sums.top = fmaxf(sums.top, token(i).top + sums.decay);
      sums.decay += token(i).decay;
    }
    EACH(i, STEPS) {
      const float weight = quick_exp((token(i).top - sums.top) + decay_after[i]);
      sums.numerator += weight * token(i).numerator;
      sums.denominator += weight;
    }
    return sums;
  }
};

__device__ inline Sums load_sums(const float* from, const Place& place, int index, int count) {
  const float* at = from + place.in_row(3 * index, 3 * count);
  return {at[0], at[place.channels], at[2 * place.channels], 0.f};
}

__device__ inline void store_sums(float* to, const Place& place, int index, int count, Sums sums) {
  if (!place.live || threadIdx.y != 0) return;
  float* at = to + place.in_row(3 * index, 3 * count);
  at[0] = sums.numerator;
  at[place.channels] = sums.denominator;
  at[2 * place.channels] = sums.top;
}

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS, 2)
    wkv4_forward(Span span, const float* first_state, float* state, float* __restrict__ saved,
                 const float* __restrict__ decay, const float* __restrict__ bonus,
                 const Element* __restrict__ key, const Element* __restrict__ value,
                 const Element* __restrict__ gate, Element* __restrict__ output) {
  __shared__ Tile keys, values, gates;  // the output leaves through `gates`
  __shared__ Board<Sums> board;
  const Place place(span);
  const float w = decay[place.channel], u = bonus[place.channel];
  const int tiles = ceil_div(span.length, TILE);
  const float* before = span.start == 0 ? first_state : state;
  Sums carried = before ? load_sums(before, place, 0, 1) : Sums{0.f, 0.f, EMPTY_TOP, 0.f};

  Rows<Element> next_keys, next_values, next_gates;
  const auto fetch = [&](int begin) {
    next_keys.fetch(key, place, begin);
    next_values.fetch(value, place, begin);
    next_gates.fetch(gate, place, begin);
  };
  fetch(threadIdx.y * STEPS);

  for (int tile = 0; tile < tiles; ++tile) {
    const int begin = tile * TILE + threadIdx.y * STEPS;
    keys.put(next_keys);
    values.put(next_values);
    gates.put(next_gates);
    fetch(begin + TILE);
    store_sums(saved, place, tile, tiles, carried);
    __syncwarp();  // rows written

    const Chunk chunk = {keys, values, w, span.length - begin};
    const auto scanned = scan(carried, chunk.reduced(), threadIdx.y, board);
    carried = scanned.total;
    Sums past = scanned.before;
    EACH(i, STEPS) {
      const Sums token = chunk.token(i);
      const Weights share = output_weights(past, token.top, u);
      const float average = share.past * past.numerator + share.now * token.numerator;
      gates.column(i) = narrow(sigmoid(widen(gates.column(i))) * average);
      past = join(past, token);
    }
    __syncwarp();  // columns written
    gates.rows().write(output, place, begin);
  }
  store_sums(state, place, 0, 1, carried);
}

// Two blocks share an SM, unless the rows in flight need more registers than that leaves.
constexpr int BACKWARD_BLOCKS = ALIGNED && sizeof(Element) == 2 ? 2 : 1;

// Gradients are taken with respect to the scaled sums, so no factor exceeds one and they need
// no exponent of their own.
extern "C" __global__ void __launch_bounds__(LANES * CHUNKS, BACKWARD_BLOCKS)
    wkv4_backward(Span span, const float* grad_last, float* grad_state,
                  const float* __restrict__ saved, const float* __restrict__ decay,
                  const float* __restrict__ bonus, const Element* __restrict__ key,
                  const Element* __restrict__ value, const Element* __restrict__ gate,
                  const Element* __restrict__ grad_output, float* __restrict__ grad_decay,
                  float* __restrict__ grad_bonus, Element* __restrict__ grad_key,
                  Element* __restrict__ grad_value, Element* __restrict__ grad_gate) {
  __shared__ Tile keys, values, gates, grads;  // each gradient leaves through its input's tile
  __shared__ Board<Sums> sums_board;
  __shared__ Board<Pull> pull_board;
  const Place place(span);
  const float w = decay[place.channel], u = bonus[place.channel];
  const int tiles = ceil_div(span.length, TILE);
  const float* later = span.ends_text() ? grad_last : grad_state;
  const Sums incoming = later ? load_sums(later, place, 0, 1) : Sums{};
  Pull carried = {incoming.numerator, incoming.denominator, 0.f};
  float grad_w = 0.f, grad_u = 0.f;

  Rows<Element> next_keys, next_values, next_gates, next_grads;
  const auto fetch = [&](int begin) {
    next_keys.fetch(key, place, begin);
    next_values.fetch(value, place, begin);
    next_gates.fetch(gate, place, begin);
    next_grads.fetch(grad_output, place, begin);
  };
  fetch((tiles - 1) * TILE + threadIdx.y * STEPS);

  for (int tile = tiles - 1; tile >= 0; --tile) {
    const int begin = tile * TILE + threadIdx.y * STEPS;
    const Sums start = load_sums(saved, place, tile, tiles);
    keys.put(next_keys);
    values.put(next_values);
    gates.put(next_gates);
    grads.put(next_grads);
    if (tile > 0) fetch(begin - TILE);
    __syncwarp();  // rows written

    const Chunk chunk = {keys, values, w, span.length - begin};
    const Sums reduced = chunk.reduced();
    const auto sums = scan(start, reduced, threadIdx.y, sums_board);

    // The decay's gradient is linear in the pull from after the chunk. What the chunk's own steps
    // add is summed here, by the slopes of the sums, so that no step's sums need be kept.
    Sums past = sums.before;
    Pull chunk_pull = {0.f, 0.f, 1.f};
    Weights steps[STEPS], grad_shares[STEPS];
    float averages[STEPS];
    float numerator_slope = 0.f, denominator_slope = 0.f;
    EACH(i, STEPS) {
      const Sums token = chunk.token(i);
      const Weights share = output_weights(past, token.top, u);
      const float average = share.past * past.numerator + share.now * token.numerator;
      const float open = sigmoid(widen(gates.column(i)));
      const float grad_average = widen(grads.column(i)) * open;
      gates.column(i) = narrow(grad_average * average * (1.f - open));
      averages[i] = average;
      grad_shares[i] = {grad_average * share.past, grad_average * share.now};
      grad_u += grad_shares[i].now * (token.numerator - average);

      float top;
      steps[i] = join_weights(past, token, top);
      const Pull pull = {grad_shares[i].past, -grad_average * average * share.past, steps[i].past};
      chunk_pull = join(pull, chunk_pull);
      grad_w += pull.numerator * numerator_slope + pull.denominator * denominator_slope;
      if (i < chunk.steps) {
        numerator_slope = pull.factor * (numerator_slope + past.numerator);
        denominator_slope = pull.factor * (denominator_slope + past.denominator);
      }
      past = join(past, token);
    }
    // The product of the steps' factors, with one rounding instead of one per step.
    chunk_pull.factor = quick_exp((sums.before.top - sums.through.top) + reduced.decay);
    // The scan and the replay round `top` differently; this converts between their scales.
    const Pull rescale = {0.f, 0.f, quick_exp(past.top - sums.through.top)};
    const auto pulled = scan(carried, chunk_pull, CHUNKS - 1 - threadIdx.y, pull_board);
    carried = pulled.total;

    Pull after = join(pulled.before, rescale);
    grad_w += after.numerator * numerator_slope + after.denominator * denominator_slope;
#pragma unroll
    for (int i = STEPS - 1; i >= 0; --i) {
      const float v = widen(values.column(i)), direct = grad_shares[i].now;
      const float through_sums = v * after.numerator + after.denominator;
      values.column(i) = narrow(direct + steps[i].now * after.numerator);
      keys.column(i) = narrow(direct * (v - averages[i]) + steps[i].now * through_sums);
      const float to_past = grad_shares[i].past;
      after = join(after, Pull{to_past, -to_past * averages[i], steps[i].past});
    }
    __syncwarp();  // columns written
    keys.rows().write(grad_key, place, begin);
    values.rows().write(grad_value, place, begin);
    gates.rows().write(grad_gate, place, begin);
  }

  const Sums first = load_sums(saved, place, 0, tiles);
  const float grad_top =
      first.numerator * carried.numerator + first.denominator * carried.denominator;
  store_sums(grad_state, place, 0, 1, {carried.numerator, carried.denominator, grad_top, 0.f});

  // With factors of one, the scan adds up the chunks in a fixed order.
  const Pull totals = scan(Pull{}, Pull{grad_w, grad_u, 1.f}, threadIdx.y, pull_board).total;
  if (!place.live || threadIdx.y != 0) return;
  const long long at = place.in_row(0, 1);
  grad_decay[at] = totals.numerator + (span.ends_text() ? 0.f : grad_decay[at]);
  grad_bonus[at] = totals.denominator + (span.ends_text() ? 0.f : grad_bonus[at]);
}
