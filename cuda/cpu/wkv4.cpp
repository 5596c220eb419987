// Gated WKV-4 for CPUs. The formulas are in rwkvtrain/ops/reference.py.
#include "common.h"

namespace {

constexpr float NO_EXPONENT = -1e38f;

// The weighted sums over the past, divided by exp(max_exponent).
struct Sums {
  Vec numerator, denominator, max_exponent;
};

struct Weights {
  Vec past, now;
};

inline Sums load_sums(const float* from, const Slab& slab, int index, int count, int j) {
  const float* at = from + slab.at(3 * index, 3 * count, j);
  return {slab.load(at, j), slab.load(at + slab.channels, j), slab.load(at + 2 * slab.channels, j)};
}

inline void store_sums(float* to, const Slab& slab, int index, int count, int j, const Sums& sums) {
  float* at = to + slab.at(3 * index, 3 * count, j);
  slab.store(at, j, sums.numerator);
  slab.store(at + slab.channels, j, sums.denominator);
  slab.store(at + 2 * slab.channels, j, sums.max_exponent);
}

// The weights of the past sums and of the current token in an output.
inline Weights output_weights(const Sums& past, Vec k, Vec u) {
  const Vec exponent_gap = (k - past.max_exponent) + u, small = exp(minus_abs(exponent_gap)),
            one = splat(1.f);
  const Weights w = {select(exponent_gap > 0.f, small, one),
                     select(exponent_gap > 0.f, one, small)};
  const Vec scale = 1.f / (w.past * past.denominator + w.now);
  return {w.past * scale, w.now * scale};
}

// Takes a token into the sums. Subtracting the exponents first cancels the rounding of
// `max_exponent`.
inline Weights advance(Sums& sums, Vec k, Vec v, Vec w) {
  const Vec max_exponent = maximum(sums.max_exponent + w, k),
            past = (sums.max_exponent - max_exponent) + w, now = k - max_exponent;
  // One of the two exponents is zero but for rounding, and there exp(x) is 1 + x.
  const Vec small = exp(select(now < 0.f, now, past));
  const Weights step = {select(now < 0.f, 1.f + past, small), select(now < 0.f, small, splat(1.f))};
  sums = {step.past * sums.numerator + step.now * v, step.past * sums.denominator + step.now,
          max_exponent};
  return step;
}

}  // namespace

extern "C" void wkv4_forward(Shape shape, const float* first_state, float* state, float* saved,
                             const float* decay, const float* bonus, const float* key,
                             const float* value, const float* gate, float* output) {
  const int saves = ceil_div(shape.time, SAVE_EVERY);
  for_each_slab(shape, [=](const Slab slab) {
    Sums sums[SLAB_VECTORS];
    Vec w[SLAB_VECTORS], u[SLAB_VECTORS];
    for (int j = 0; j < slab.vectors(); ++j) {
      const Sums empty = {{}, {}, splat(NO_EXPONENT)};
      sums[j] = first_state ? load_sums(first_state, slab, 0, 1, j) : empty;
      w[j] = slab.load(decay + slab.first + j * WIDTH, j);
      u[j] = slab.load(bonus + slab.first + j * WIDTH, j);
    }
    for (int t = 0; t < slab.sequence.length; ++t) {
      if (t % SAVE_EVERY == 0)
        for (int j = 0; j < slab.vectors(); ++j)
          store_sums(saved, slab, t / SAVE_EVERY, saves, j, sums[j]);
      for (int j = 0; j < slab.vectors(); ++j) {
        const int64_t at = slab.at_step(t, j);
        const Vec k = slab.load(key + at, j), v = slab.load(value + at, j);
        const Weights weights = output_weights(sums[j], k, u[j]);
        const Vec average = weights.past * sums[j].numerator + weights.now * v;
        slab.store(output + at, j, sigmoid(slab.load(gate + at, j)) * average);
        advance(sums[j], k, v, w[j]);
      }
    }
    for (int j = 0; j < slab.vectors(); ++j) store_sums(state, slab, 0, 1, j, sums[j]);
  });
}

// Gradients are taken with respect to the scaled sums, so no factor exceeds one.
extern "C" void wkv4_backward(Shape shape, const float* grad_last, float* grad_state,
                              const float* saved, const float* decay, const float* bonus,
                              const float* key, const float* value, const float* gate,
                              const float* grad_output, float* grad_decay, float* grad_bonus,
                              float* grad_key, float* grad_value, float* grad_gate) {
  const int saves = ceil_div(shape.time, SAVE_EVERY);
  for_each_slab(shape, [=](const Slab slab) {
    Sums past[SAVE_EVERY + 1][SLAB_VECTORS], after[SLAB_VECTORS];
    Weights steps[SAVE_EVERY][SLAB_VECTORS];
    Vec w[SLAB_VECTORS], u[SLAB_VECTORS], grad_w[SLAB_VECTORS] = {}, grad_u[SLAB_VECTORS] = {};
    for (int j = 0; j < slab.vectors(); ++j) {
      after[j] = grad_last ? load_sums(grad_last, slab, 0, 1, j) : Sums{};
      w[j] = slab.load(decay + slab.first + j * WIDTH, j);
      u[j] = slab.load(bonus + slab.first + j * WIDTH, j);
    }
    for (int save = (slab.sequence.length - 1) / SAVE_EVERY; save >= 0; --save) {
      const int begin = save * SAVE_EVERY;
      const int length = std::min(SAVE_EVERY, slab.sequence.length - begin);
      for (int j = 0; j < slab.vectors(); ++j) past[0][j] = load_sums(saved, slab, save, saves, j);
      for (int i = 0; i < length; ++i)
        for (int j = 0; j < slab.vectors(); ++j) {
          const int64_t at = slab.at_step(begin + i, j);
          Sums sums = past[i][j];
          steps[i][j] = advance(sums, slab.load(key + at, j), slab.load(value + at, j), w[j]);
          past[i + 1][j] = sums;
        }
      for (int i = length - 1; i >= 0; --i)
        for (int j = 0; j < slab.vectors(); ++j) {
          const int64_t at = slab.at_step(begin + i, j);
          const Sums& sums = past[i][j];
          const Weights step = steps[i][j];
          const Weights weights = output_weights(sums, slab.load(key + at, j), u[j]);
          const Vec v = slab.load(value + at, j), sigmoid_gate = sigmoid(slab.load(gate + at, j));
          const Vec average = weights.past * sums.numerator + weights.now * v;
          const Vec grad_average = slab.load(grad_output + at, j) * sigmoid_gate;
          const Vec direct_v = grad_average * weights.now, direct_k = direct_v * (v - average);
          const Vec numerator = after[j].numerator, denominator = after[j].denominator;
          slab.store(grad_gate + at, j, grad_average * average * (1.f - sigmoid_gate));
          slab.store(grad_value + at, j, direct_v + step.now * numerator);
          slab.store(grad_key + at, j, direct_k + step.now * (v * numerator + denominator));
          grad_u[j] += direct_k;
          grad_w[j] += step.past * (sums.numerator * numerator + sums.denominator * denominator);
          after[j].numerator = step.past * numerator + grad_average * weights.past;
          after[j].denominator = step.past * denominator - grad_average * weights.past * average;
        }
    }
    for (int j = 0; j < slab.vectors(); ++j) {
      after[j].max_exponent = past[0][j].numerator * after[j].numerator +
                     past[0][j].denominator * after[j].denominator;
      store_sums(grad_state, slab, 0, 1, j, after[j]);
      slab.store(grad_decay + slab.at(0, 1, j), j, grad_w[j]);
      slab.store(grad_bonus + slab.at(0, 1, j), j, grad_u[j]);
    }
  });
}
