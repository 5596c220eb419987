// The stagers of wkv_tiled.cu, one for each of the head's channels.
//
// RWKV-7's decay is at least 0.545, so the product P of a chunk's decays stays far from zero, and
// the state divided by P needs no decay: the stagers multiply what reads it by P, and divide what
// writes it. The decay of RWKV-5 and 6 reaches zero, so there the walkers apply it at each step.
//
// The gradient of a decay's logarithm is sum(G * S) over the values at the span's end, plus r dr
// and unit d unit for each read that the decay precedes, minus k dk and erasing d erasing for each
// write from its step on. The pass forwards leaves `span_ends`, and the reads' part in `terms`.
//
// In RWKV-5 and 6, what a step reads of the write just before it has met no decay, and cancels in
// that sum. Where the decay is strong, its rounding error would outweigh all the rest. So their
// passes by key write one step late, and sum only the reads that lack the latest write.
#pragma once
#include "wkv_layout.cuh"

#define EACH_STEP(step) _Pragma("unroll") for (int step = 0; step < CHUNK; ++step)

struct Decay {
  float logarithm, slope;  // the slope of that logarithm

  __device__ explicit Decay(float raw) {
    if (ERASES) {
      const float open = sigmoid(raw);
      logarithm = -0.60653066f * open;
      slope = logarithm * (1.f - open);
    } else {
      logarithm = -__expf(raw);
      // From here on the decay is below 1e-8: its true slope is less than our rounding error.
      slope = raw < 3.f ? logarithm : 0.f;
    }
  }
};

// What the stagers of a pass by key keep of a chunk, to turn its results into gradients.
struct Kept {
  float keyed[PAIRS][CHUNK][HEAD];  // the vectors whose gradients the results are
  float scales[CHUNK][HEAD];        // RWKV-7: P forwards, and 1 / P backwards
};

template <bool BACKWARDS>
struct Stager {
  // As loaded: widening it at once would wait for the loads.
  struct Step {
    Element r, k, v, change, unit, erasing;
    float grad_y, erased, grad_erased;
  };

  // S is read at `reader`, and gains `writer` times `written`. So G is read at `writer`, and gains
  // `reader` times `grad_read`.
  struct Pair {
    float reader, writer;      // along the keys
    float written, grad_read;  // along the values
  };

  const Route<BACKWARDS>& route;
  const Tensors& tensors;
  const int channel;  // within the head
  const bool owns;    // whether it has a place in the block's WIDTH
  const float base_decay;
  Step loaded[CHUNK] = {};
  float late_key = 0.f, late_value = 0.f;  // the write that is held back
  float pending_term = 0.f;                // by key, forwards
  // By key, backwards. Slopes wait two turns in registers, because shared memory is full.
  float terms[CHUNK], staged_slopes[CHUNK] = {}, slopes[CHUNK];
  float grad_logarithm = 0.f, grad_base = 0.f;

  __device__ Stager(const Route<BACKWARDS>& route, const Tensors& tensors)
      : route(route),
        tensors(tensors),
        channel(threadIdx.x - WALKERS),
        owns(WIDTH == HEAD || channel < WIDTH),
        base_decay(tensors.table[route.head_channel + channel]) {}

  // While the walkers are on one turn, this stores the turn before, stages the turn after, and
  // starts to load the one after that.
  __device__ __forceinline__ void run(Staged (&staged)[2], const Results (&results)[2]) {
    __shared__ Kept kept[2];
    load(0);
    if (BY_KEY && BACKWARDS) grad_logarithm = tensors.span_ends[route.in_span(channel)];
#pragma unroll 1
    for (int turn = 0; turn < route.chunks + 2; ++turn) {
      const int side = turn % 2;
      if (turn >= 2) store(turn - 2, results[side], kept[side]);
      if (BY_KEY && BACKWARDS) EACH_STEP(step) slopes[step] = staged_slopes[step];
      if (turn < route.chunks) stage(turn, staged[side], kept[side]);
      if (turn + 1 < route.chunks) load(turn + 1);
      if (turn > route.chunks) break;
      if (BY_KEY && BACKWARDS && turn >= 1) load_terms(turn - 1);
      MEET();
    }
    const long long last = route.origin + (long long)(route.steps - 1) * route.channels + channel;
    if (BY_KEY && !BACKWARDS) tensors.terms[last] = pending_term;
    if (BY_KEY && BACKWARDS) tensors.grad_table[route.in_span(channel)] = grad_base;
  }

  // Steps past the end load the last one again, which needs no branch. `stage` makes them idle.
  __device__ long long index_to_load(int turn, int step) const {
    return route.index_of(turn) + channel + min(step, route.steps_left(turn) - 1) * route.channels;
  }

  __device__ __forceinline__ void load(int turn) {
    const Sequences& in = tensors.inputs;
    EACH_STEP(step) {
      const long long at = index_to_load(turn, step);
      Step& to = loaded[step];
      to.r = in.r[at];
      to.k = in.k[at];
      if (VERSION > 5) to.change = in.change[at];
      if (ERASES) to.unit = in.unit[at];
      if (ERASES) to.erasing = in.erasing[at];
      if (owns && (BY_KEY || !BACKWARDS)) to.v = in.v[at + route.first_owned];
      if (owns && (BY_KEY || BACKWARDS)) to.grad_y = tensors.grad_y[at + route.first_owned];
      if (ERASES && BY_KEY) to.erased = tensors.erased[at];
      if (ERASES && BY_KEY) to.grad_erased = tensors.grad_erased[at];
    }
  }

  __device__ __forceinline__ void load_terms(int turn) {
    EACH_STEP(step) terms[step] = tensors.terms[index_to_load(turn, step)];
  }

  __device__ __forceinline__ void stage(int turn, Staged& chunk, Kept& kept) {
    if constexpr (ERASES) stage_erasing(route.steps_left(turn), chunk, kept);
    else stage_decaying(route.steps_left(turn), chunk, kept);
  }

  __device__ __forceinline__ void stage_decaying(int steps_left, Staged& chunk, Kept& kept) {
    EACH_STEP(count) {
      const int step = route.step_at(count);
      const bool idle = step >= steps_left;
      const Step& in = loaded[step];
      const Decay decay(VERSION == 5 ? base_decay : base_decay + widen(in.change));
      chunk.decays[step][channel] = idle ? 1.f : __expf(decay.logarithm);
      staged_slopes[step] = decay.slope;
      place<MAIN>({widen(in.r), widen(in.k), widen(in.v), in.grad_y}, step, idle, chunk, kept);
    }
  }

  __device__ __forceinline__ void stage_erasing(int steps_left, Staged& chunk, Kept& kept) {
    float logarithm = 0.f, product = 1.f;  // of the decays since the chunk began
    EACH_STEP(step) {
      const bool idle = step >= steps_left;
      const Step& in = loaded[step];
      const Decay decay(base_decay + widen(in.change));
      const float before = product;
      logarithm += idle ? 0.f : decay.logarithm;
      product = __expf(logarithm);
      const float inverse = __fdividef(1.f, product);
      const float r = widen(in.r) * product, k = widen(in.k) * inverse;
      const float unit = widen(in.unit) * before, erasing = widen(in.erasing) * inverse;
      place<MAIN>({r, k, widen(in.v), in.grad_y}, step, idle, chunk, kept);
      place<ERASE>({-unit, erasing, in.erased, in.grad_erased}, step, idle, chunk, kept);
      if (BY_KEY) kept.scales[step][channel] = BACKWARDS ? inverse : product;
      staged_slopes[step] = decay.slope;
    }
    chunk.decays[0][channel] = product;
  }

  template <int WHICH>
  __device__ __forceinline__ void place(Pair pair, int step, bool idle, Staged& chunk, Kept& kept) {
    const float key_read = BACKWARDS ? pair.writer : pair.reader;
    const float value_read = BACKWARDS ? pair.written : pair.grad_read;
    float key_write = BACKWARDS ? pair.reader : pair.writer;
    float value_write = BACKWARDS ? pair.grad_read : pair.written;
    if (idle) {
      key_write = 0.f;
    } else if (WRITES_LATE) {
      exchange(key_write, late_key);
      exchange(value_write, late_value);
    }
    chunk.read_rows[WHICH][step][channel] = BY_KEY ? value_read : key_read;
    chunk.write_rows[WHICH][step][channel] = BY_KEY ? value_write : key_write;
    if constexpr (BY_KEY) {
      chunk.factors[WHICH][step][channel] = key_write;
      kept.keyed[WHICH][step][channel] = key_read;
    } else if constexpr (WHICH == MAIN) {
      if (owns) chunk.factors[MAIN][step][channel] = value_write;
    }
  }

  __device__ static void exchange(float& one, float& other) {
    const float held = one;
    one = other;
    other = held;
  }

  __device__ __forceinline__ void store(int turn, const Results& results, const Kept& kept) {
    if (!owns) return;
    // Two copies, so that the one for whole chunks has no test at each step.
    if (route.steps_left(turn) >= CHUNK) store_steps(turn, CHUNK, results, kept);
    else store_steps(turn, route.steps_left(turn), results, kept);
  }

  __device__ __forceinline__ void store_steps(int turn, int steps, const Results& results,
                                              const Kept& kept) {
    const long long first = route.index_of(turn) + route.first_owned + channel;
    EACH_STEP(count) {
      const int step = route.step_at(count);
      if (step >= steps) continue;
      const long long at = first + step * route.channels;
      const bool enters_span = turn == 0 && step == (BACKWARDS ? steps - 1 : 0);
      if (!BY_KEY) store_by_value(at, step, results);
      else if (BACKWARDS) store_grads_of_writes(at, step, enters_span, results, kept);
      else store_grads_of_reads(at, step, enters_span, results, kept);
    }
  }

  __device__ __forceinline__ void store_by_value(long long at, int step,
                                                 const Results& results) const {
    if (BACKWARDS) tensors.grads.v[at] = narrow(results[MAIN][step][channel]);
    else tensors.y[at] = results[MAIN][step][channel];
    float* erased = BACKWARDS ? tensors.grad_erased : tensors.erased;
    if (ERASES) erased[at] = results[ERASE][step][channel];
  }

  __device__ __forceinline__ void store_grads_of_reads(long long at, int step, bool enters_span,
                                                       const Results& results, const Kept& kept) {
    const float grad_r = results[MAIN][step][channel], r = kept.keyed[MAIN][step][channel];
    float term_before;  // a read that comes before its step's decay counts for the step before
    if constexpr (ERASES) {
      const float grad_reader = results[ERASE][step][channel];
      const float before = step ? kept.scales[step - 1][channel] : 1.f;
      tensors.grads.r[at] = narrow(grad_r * kept.scales[step][channel]);
      tensors.grads.unit[at] = narrow(-grad_reader * before);
      term_before = pending_term + grad_reader * kept.keyed[ERASE][step][channel];
      pending_term = grad_r * r;
    } else {
      tensors.grads.r[at] = narrow(grad_r);
      term_before = results[OLDER][step][channel] * r;
    }
    if (!enters_span) tensors.terms[at - route.channels] = term_before;
  }

  __device__ __forceinline__ void store_grads_of_writes(long long at, int step, bool enters_span,
                                                        const Results& results, const Kept& kept) {
    const float grad_k = results[MAIN][step][channel], k = kept.keyed[MAIN][step][channel];
    if constexpr (ERASES) {
      const float grad_erasing = results[ERASE][step][channel];
      const float erasing = kept.keyed[ERASE][step][channel], inverse = kept.scales[step][channel];
      tensors.grads.k[at] = narrow(grad_k * inverse);
      tensors.grads.erasing[at] = narrow(grad_erasing * inverse);
      grad_logarithm += terms[step] - grad_k * k - grad_erasing * erasing;
    } else {
      tensors.grads.k[at] = narrow(grad_k);
      // The span's last write came too late for `span_ends`, so it is not taken out again.
      if (!enters_span) grad_logarithm += terms[step] - results[OLDER][step][channel] * k;
    }
    const float grad_raw = grad_logarithm * slopes[step];
    if (VERSION > 5) tensors.grads.change[at] = narrow(grad_raw);
    grad_base += grad_raw;
  }
};
