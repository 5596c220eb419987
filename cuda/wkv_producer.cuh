// The producers of wkv_tiled.cu, one for each of the head's channels.
//
// RWKV-7's decay is at least 0.545, so the product P of a chunk's decays stays far from zero, and
// the state divided by P needs no decay: the producers multiply what reads it by P, and divide what
// writes it. The decay of RWKV-5 and 6 reaches zero, so there the consumers apply it at each step.
//
// The gradient of a decay's logarithm is sum(G * S) over the values at the span's end, plus r dr
// and kk dkk for each read that the decay precedes, minus k dk and kk_a dkk_a for each
// write from its step on. The pass forwards leaves `span_ends`, and the reads' part in `terms`.
//
// In RWKV-5 and 6, what a step reads of the write just before it has met no decay, and cancels in
// that sum. Where the decay is strong, its rounding error would outweigh all the rest. So their
// passes by key write one step late, and sum only the reads that lack the latest write.
#pragma once
#include "wkv_layout.cuh"

#define EACH_STEP(step) _Pragma("unroll") for (int step = 0; step < CHUNK; ++step)

struct Decay {
  float log_decay, d_log_decay;  // the second is by the raw decay

  __device__ explicit Decay(float raw) {
    if (IS_WKV7) {
      const float sigmoid_gate = sigmoid(raw);
      log_decay = -0.60653066f * sigmoid_gate;
      d_log_decay = log_decay * (1.f - sigmoid_gate);
    } else {
      log_decay = -__expf(raw);
      // From here on the decay is below 1e-8: its true derivative is less than our rounding error.
      d_log_decay = raw < 3.f ? log_decay : 0.f;
    }
  }
};

// What the producers of a pass by key keep of a chunk, to turn its results into gradients.
struct Kept {
  float keyed[PAIRS][CHUNK][HEAD];  // the vectors whose gradients the results are
  float scales[CHUNK][HEAD];        // RWKV-7: P forwards, and 1 / P backwards
};

template <bool BACKWARDS>
struct Producer {
  // As loaded: converting it at once would wait for the loads.
  struct Step {
    Element r, k, v, w, kk, kk_a;
    float grad_y, sa, grad_sa;
  };

  // S is read at `reader`, and gains `writer` times `written`. So G is read at `writer`, and gains
  // `reader` times `grad_read`.
  struct Pair {
    float reader, writer;      // along the keys
    float written, grad_read;  // along the values
  };

  const BlockRange<BACKWARDS>& range;
  const Tensors& tensors;
  const int channel;  // within the head
  const bool owns;    // whether it has a place in the block's WIDTH
  const float w0;
  Step loaded[CHUNK] = {};
  float late_key = 0.f, late_value = 0.f;  // the write that is held back
  float pending_term = 0.f;                // by key, forwards
  // By key, backwards. Derivatives wait two iterations in registers, because shared memory is full.
  float terms[CHUNK], staged_d_log_decays[CHUNK] = {}, d_log_decays[CHUNK];
  float grad_log_decay = 0.f, grad_w0 = 0.f;

  __device__ Producer(const BlockRange<BACKWARDS>& range, const Tensors& tensors)
      : range(range),
        tensors(tensors),
        channel(threadIdx.x - CONSUMERS),
        owns(WIDTH == HEAD || channel < WIDTH),
        w0(tensors.params[range.head_channel + channel]) {}

  // While the consumers are on one chunk, this stores the one before, stages the one after, and
  // starts to load the one after that.
  __device__ __forceinline__ void run(Staged (&staged)[2], const Results (&results)[2]) {
    __shared__ Kept kept[2];
    load(0);
    if (BY_KEY && BACKWARDS) grad_log_decay = tensors.span_ends[range.in_span(channel)];
#pragma unroll 1
    for (int iteration = 0; iteration < range.chunks + 2; ++iteration) {
      const int side = iteration % 2;
      if (iteration >= 2) store(iteration - 2, results[side], kept[side]);
      if (BY_KEY && BACKWARDS) EACH_STEP(step) d_log_decays[step] = staged_d_log_decays[step];
      if (iteration < range.chunks) stage(iteration, staged[side], kept[side]);
      if (iteration + 1 < range.chunks) load(iteration + 1);
      if (iteration > range.chunks) break;
      if (BY_KEY && BACKWARDS && iteration >= 1) load_terms(iteration - 1);
      BLOCK_BARRIER();
    }
    const long long last = range.origin + (long long)(range.steps - 1) * range.channels + channel;
    if (BY_KEY && !BACKWARDS) tensors.terms[last] = pending_term;
    if (BY_KEY && BACKWARDS) tensors.grad_params[range.in_span(channel)] = grad_w0;
  }

  // Steps past the end load the last one again, which needs no branch. `stage` makes them idle.
  __device__ long long index_to_load(int iteration, int step) const {
    return range.index_of(iteration) + channel +
           min(step, range.steps_left(iteration) - 1) * range.channels;
  }

  __device__ __forceinline__ void load(int iteration) {
    const Sequences& in = tensors.inputs;
    EACH_STEP(step) {
      const long long at = index_to_load(iteration, step);
      Step& to = loaded[step];
      to.r = in.r[at];
      to.k = in.k[at];
      if (VERSION > 5) to.w = in.w[at];
      if (IS_WKV7) to.kk = in.kk[at];
      if (IS_WKV7) to.kk_a = in.kk_a[at];
      if (owns && (BY_KEY || !BACKWARDS)) to.v = in.v[at + range.first_owned];
      if (owns && (BY_KEY || BACKWARDS)) to.grad_y = tensors.grad_y[at + range.first_owned];
      if (IS_WKV7 && BY_KEY) to.sa = tensors.sa[at];
      if (IS_WKV7 && BY_KEY) to.grad_sa = tensors.grad_sa[at];
    }
  }

  __device__ __forceinline__ void load_terms(int iteration) {
    EACH_STEP(step) terms[step] = tensors.terms[index_to_load(iteration, step)];
  }

  __device__ __forceinline__ void stage(int iteration, Staged& chunk, Kept& kept) {
    if constexpr (IS_WKV7) stage_wkv7(range.steps_left(iteration), chunk, kept);
    else stage_wkv6(range.steps_left(iteration), chunk, kept);
  }

  __device__ __forceinline__ void stage_wkv6(int steps_left, Staged& chunk, Kept& kept) {
    EACH_STEP(count) {
      const int step = range.step_at(count);
      const bool idle = step >= steps_left;
      const Step& in = loaded[step];
      const Decay decay(VERSION == 5 ? w0 : w0 + to_float(in.w));
      chunk.decays[step][channel] = idle ? 1.f : __expf(decay.log_decay);
      staged_d_log_decays[step] = decay.d_log_decay;
      stage_pair<MAIN>({to_float(in.r), to_float(in.k), to_float(in.v), in.grad_y}, step, idle,
                       chunk, kept);
    }
  }

  __device__ __forceinline__ void stage_wkv7(int steps_left, Staged& chunk, Kept& kept) {
    float log_decay = 0.f, product = 1.f;  // of the decays since the chunk began
    EACH_STEP(step) {
      const bool idle = step >= steps_left;
      const Step& in = loaded[step];
      const Decay decay(w0 + to_float(in.w));
      const float before = product;
      log_decay += idle ? 0.f : decay.log_decay;
      product = __expf(log_decay);
      const float inverse = __fdividef(1.f, product);
      const float r = to_float(in.r) * product, k = to_float(in.k) * inverse;
      const float kk = to_float(in.kk) * before, kk_a = to_float(in.kk_a) * inverse;
      stage_pair<MAIN>({r, k, to_float(in.v), in.grad_y}, step, idle, chunk, kept);
      stage_pair<REMOVAL>({-kk, kk_a, in.sa, in.grad_sa}, step, idle, chunk, kept);
      if (BY_KEY) kept.scales[step][channel] = BACKWARDS ? inverse : product;
      staged_d_log_decays[step] = decay.d_log_decay;
    }
    chunk.decays[0][channel] = product;
  }

  template <int WHICH>
  __device__ __forceinline__ void stage_pair(Pair pair, int step, bool idle, Staged& chunk,
                                             Kept& kept) {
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

  __device__ __forceinline__ void store(int iteration, const Results& results, const Kept& kept) {
    if (!owns) return;
    // Two copies, so that the one for whole chunks has no test at each step.
    if (range.steps_left(iteration) >= CHUNK) store_steps(iteration, CHUNK, results, kept);
    else store_steps(iteration, range.steps_left(iteration), results, kept);
  }

  __device__ __forceinline__ void store_steps(int iteration, int steps, const Results& results,
                                              const Kept& kept) {
    const long long first = range.index_of(iteration) + range.first_owned + channel;
    EACH_STEP(count) {
      const int step = range.step_at(count);
      if (step >= steps) continue;
      const long long at = first + step * range.channels;
      const bool enters_span = iteration == 0 && step == (BACKWARDS ? steps - 1 : 0);
      if (!BY_KEY) store_by_value(at, step, results);
      else if (BACKWARDS) store_grads_of_writes(at, step, enters_span, results, kept);
      else store_grads_of_reads(at, step, enters_span, results, kept);
    }
  }

  __device__ __forceinline__ void store_by_value(long long at, int step,
                                                 const Results& results) const {
    if (BACKWARDS) tensors.grads.v[at] = to_element(results[MAIN][step][channel]);
    else tensors.y[at] = results[MAIN][step][channel];
    float* sa = BACKWARDS ? tensors.grad_sa : tensors.sa;
    if (IS_WKV7) sa[at] = results[REMOVAL][step][channel];
  }

  __device__ __forceinline__ void store_grads_of_reads(long long at, int step, bool enters_span,
                                                       const Results& results, const Kept& kept) {
    const float grad_r = results[MAIN][step][channel], r = kept.keyed[MAIN][step][channel];
    float term_before;  // a read that comes before its step's decay counts for the step before
    if constexpr (IS_WKV7) {
      const float grad_reader = results[REMOVAL][step][channel];
      const float before = step ? kept.scales[step - 1][channel] : 1.f;
      tensors.grads.r[at] = to_element(grad_r * kept.scales[step][channel]);
      tensors.grads.kk[at] = to_element(-grad_reader * before);
      term_before = pending_term + grad_reader * kept.keyed[REMOVAL][step][channel];
      pending_term = grad_r * r;
    } else {
      tensors.grads.r[at] = to_element(grad_r);
      term_before = results[OLDER][step][channel] * r;
    }
    if (!enters_span) tensors.terms[at - range.channels] = term_before;
  }

  __device__ __forceinline__ void store_grads_of_writes(long long at, int step, bool enters_span,
                                                        const Results& results, const Kept& kept) {
    const float grad_k = results[MAIN][step][channel], k = kept.keyed[MAIN][step][channel];
    if constexpr (IS_WKV7) {
      const float grad_kk_a = results[REMOVAL][step][channel];
      const float kk_a = kept.keyed[REMOVAL][step][channel], inverse = kept.scales[step][channel];
      tensors.grads.k[at] = to_element(grad_k * inverse);
      tensors.grads.kk_a[at] = to_element(grad_kk_a * inverse);
      grad_log_decay += terms[step] - grad_k * k - grad_kk_a * kk_a;
    } else {
      tensors.grads.k[at] = to_element(grad_k);
      // The span's last write came too late for `span_ends`, so it is not taken out again.
      if (!enters_span) grad_log_decay += terms[step] - results[OLDER][step][channel] * k;
    }
    const float grad_raw = grad_log_decay * d_log_decays[step];
    if (VERSION > 5) tensors.grads.w[at] = to_element(grad_raw);
    grad_w0 += grad_raw;
  }
};
