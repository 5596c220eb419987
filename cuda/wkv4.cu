// Gated WKV-4, parallel over time. The formulas are in rwkvtrain/ops/reference.py.
//
// A block walks through its span tile by tile. Each thread reduces one chunk of the tile, the
// block scans the summaries, and each thread replays its chunk from the state that precedes it.
// Inputs are read once. Forward saves the state at the start of each tile, and backward rebuilds
// the rest from it.
#include "common.cuh"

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
  return {__expf((earlier.top - top) + later.decay), __expf(later.top - top)};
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

// The shares of the past sums and of the current token in an output.
__device__ inline Weights output_weights(const Sums& past, float k, float u) {
  const float lead = (k - past.top) + u;
  const float small = __expf(-fabsf(lead));
  const Weights w = lead > 0.f ? Weights{small, 1.f} : Weights{1.f, small};
  const float scale = __fdividef(1.f, w.past * past.denominator + w.now);
  return {w.past * scale, w.now * scale};
}

__device__ inline Sums reduce_chunk(const float (&k)[STEPS], const float (&v)[STEPS], float w,
                                    const Place& place, int begin) {
  Sums sums = {0.f, 0.f, EMPTY_TOP, 0.f};
#pragma unroll
  for (int i = 0; i < STEPS; ++i)
    if (place.has(begin + i)) sums = join(sums, Sums{v[i], 1.f, k[i], w});
  return sums;
}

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

extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    wkv4_forward(Span span, float* state, float* __restrict__ saved,
                 const float* __restrict__ decay, const float* __restrict__ bonus,
                 const Element* __restrict__ key, const Element* __restrict__ value,
                 const Element* __restrict__ gate, Element* __restrict__ output) {
  __shared__ Board<Sums> board;
  const Place place(span);
  const float w = decay[place.channel], u = bonus[place.channel];
  const int tiles = ceil_div(span.length, TILE);
  Sums carried = load_sums(state, place, 0, 1);

  for (int tile = 0; tile < tiles; ++tile) {
    const int begin = tile * TILE + threadIdx.y * STEPS;
    float k[STEPS], v[STEPS], r[STEPS];
    load_steps(k, key, place, begin);
    load_steps(v, value, place, begin);
    load_steps(r, gate, place, begin);
    store_sums(saved, place, tile, tiles, carried);

    const auto scanned = scan(carried, reduce_chunk(k, v, w, place, begin), threadIdx.y, board);
    carried = scanned.total;
    Sums past = scanned.before;
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      if (!place.has(begin + i)) continue;
      const Weights share = output_weights(past, k[i], u);
      const float average = share.past * past.numerator + share.now * v[i];
      output[place.at(begin + i)] = narrow(sigmoid(r[i]) * average);
      past = join(past, Sums{v[i], 1.f, k[i], w});
    }
  }
  store_sums(state, place, 0, 1, carried);
}

// Adds the block's sum of `mine` to one number per channel, in a fixed order.
__device__ inline void add_over_chunks(float* total, float mine, const Place& place,
                                       float (&parts)[CHUNKS][LANES]) {
  parts[threadIdx.y][threadIdx.x] = mine;
  __syncthreads();  // parts written
  if (!place.live || threadIdx.y != 0) return;
  float sum = 0.f;
  for (int chunk = 0; chunk < CHUNKS; ++chunk) sum += parts[chunk][threadIdx.x];
  total[place.in_row(0, 1)] += sum;
}

// Gradients are taken with respect to the scaled sums, so no factor exceeds one and they need
// no exponent of their own.
extern "C" __global__ void __launch_bounds__(LANES * CHUNKS)
    wkv4_backward(Span span, float* grad_state, const float* __restrict__ saved,
                  const float* __restrict__ decay, const float* __restrict__ bonus,
                  const Element* __restrict__ key, const Element* __restrict__ value,
                  const Element* __restrict__ gate, const Element* __restrict__ grad_output,
                  float* __restrict__ grad_decay, float* __restrict__ grad_bonus,
                  Element* __restrict__ grad_key, Element* __restrict__ grad_value,
                  Element* __restrict__ grad_gate) {
  __shared__ Board<Sums> sums_board;
  __shared__ Board<Pull> pull_board;
  __shared__ float decay_parts[CHUNKS][LANES], bonus_parts[CHUNKS][LANES];
  const Place place(span);
  const float w = decay[place.channel], u = bonus[place.channel];
  const int tiles = ceil_div(span.length, TILE);
  const Sums incoming = load_sums(grad_state, place, 0, 1);
  Pull carried = {incoming.numerator, incoming.denominator, 0.f};
  float grad_w = 0.f, grad_u = 0.f;

  for (int tile = tiles - 1; tile >= 0; --tile) {
    const int begin = tile * TILE + threadIdx.y * STEPS;
    float k[STEPS], v[STEPS], r[STEPS], g[STEPS];
    load_steps(k, key, place, begin);
    load_steps(v, value, place, begin);
    load_steps(r, gate, place, begin);
    load_steps(g, grad_output, place, begin);
    const Sums chunk = reduce_chunk(k, v, w, place, begin);
    const auto sums = scan(load_sums(saved, place, tile, tiles), chunk, threadIdx.y, sums_board);

    Sums past = sums.before;
    Pull pulls[STEPS] = {}, chunk_pull = {0.f, 0.f, 1.f};
    float numerator[STEPS] = {}, denominator[STEPS] = {}, entering[STEPS] = {};
    float direct_k[STEPS] = {}, direct_v[STEPS] = {};
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      if (!place.has(begin + i)) continue;
      const Weights share = output_weights(past, k[i], u);
      const float average = share.past * past.numerator + share.now * v[i];
      const float open = sigmoid(r[i]), grad_average = g[i] * open;
      grad_gate[place.at(begin + i)] = narrow(grad_average * average * (1.f - open));
      direct_v[i] = grad_average * share.now;
      direct_k[i] = direct_v[i] * (v[i] - average);
      grad_u += direct_k[i];

      const Sums token = {v[i], 1.f, k[i], w};
      float top;
      const Weights step = join_weights(past, token, top);
      pulls[i] = {grad_average * share.past, -grad_average * share.past * average, step.past};
      chunk_pull = join(pulls[i], chunk_pull);
      numerator[i] = past.numerator;
      denominator[i] = past.denominator;
      entering[i] = step.now;
      past = join(past, token);
    }
    // The product of the steps' factors, with one rounding instead of one per step.
    chunk_pull.factor = __expf((sums.before.top - sums.through.top) + chunk.decay);
    // The scan and the replay round `top` differently; this converts between their scales.
    const Pull rescale = {0.f, 0.f, __expf(past.top - sums.through.top)};
    const auto pulled = scan(carried, chunk_pull, CHUNKS - 1 - threadIdx.y, pull_board);
    carried = pulled.total;

    Pull after = join(pulled.before, rescale);
#pragma unroll
    for (int i = STEPS - 1; i >= 0; --i) {
      if (!place.has(begin + i)) continue;
      const long long at = place.at(begin + i);
      grad_value[at] = narrow(direct_v[i] + entering[i] * after.numerator);
      grad_key[at] =
          narrow(direct_k[i] + entering[i] * (v[i] * after.numerator + after.denominator));
      grad_w += pulls[i].factor *
                (numerator[i] * after.numerator + denominator[i] * after.denominator);
      after = join(after, pulls[i]);
    }
  }

  const Sums first = load_sums(saved, place, 0, tiles);
  const float grad_top =
      first.numerator * carried.numerator + first.denominator * carried.denominator;
  store_sums(grad_state, place, 0, 1, {carried.numerator, carried.denominator, grad_top, 0.f});
  add_over_chunks(grad_decay, grad_w, place, decay_parts);
  add_over_chunks(grad_bonus, grad_u, place, bonus_parts);
}
