// SpikeGPT's leaky integrate-and-fire neuron for CPUs. The formulas are in
// rwkvtrain/ops/reference.py.
#include "common.h"

namespace {

constexpr float PI = 3.14159265358979f;

inline Vec charge(Vec membrane, Vec input) { return membrane + (input - membrane) * 0.5f; }
inline Vec fire(Vec charged) { return select(charged >= 1.f, splat(1.f), Vec{}); }

}  // namespace

extern "C" void lif_forward(Shape shape, float* state, float* saved, const float* input,
                            float* spikes) {
  const int saves = ceil_div(shape.time, SAVE_EVERY);
  for_each_slab(shape, [=](const Slab slab) {
    Vec membrane[SLAB_VECTORS];
    for (int j = 0; j < slab.vectors(); ++j) membrane[j] = slab.load(state + slab.at(0, 1, j), j);
    for (int t = 0; t < shape.time; ++t)
      for (int j = 0; j < slab.vectors(); ++j) {
        if (t % SAVE_EVERY == 0)
          slab.store(saved + slab.at(t / SAVE_EVERY, saves, j), j, membrane[j]);
        const int64_t at = slab.at(t, shape.time, j);
        const Vec charged = charge(membrane[j], slab.load(input + at, j)), spike = fire(charged);
        slab.store(spikes + at, j, spike);
        membrane[j] = charged * (1.f - spike);
      }
    for (int j = 0; j < slab.vectors(); ++j) slab.store(state + slab.at(0, 1, j), j, membrane[j]);
  });
}

extern "C" void lif_backward(Shape shape, float* grad_state, const float* saved,
                             const float* input, const float* grad_spikes, float* grad_input) {
  const int saves = ceil_div(shape.time, SAVE_EVERY);
  for_each_slab(shape, [=](const Slab slab) {
    Vec charges[SAVE_EVERY][SLAB_VECTORS], membrane[SLAB_VECTORS], after[SLAB_VECTORS];
    for (int j = 0; j < slab.vectors(); ++j) after[j] = slab.load(grad_state + slab.at(0, 1, j), j);
    for (int save = saves - 1; save >= 0; --save) {
      const int begin = save * SAVE_EVERY, length = std::min(SAVE_EVERY, shape.time - begin);
      for (int j = 0; j < slab.vectors(); ++j)
        membrane[j] = slab.load(saved + slab.at(save, saves, j), j);
      for (int i = 0; i < length; ++i)
        for (int j = 0; j < slab.vectors(); ++j) {
          const Vec x = slab.load(input + slab.at(begin + i, shape.time, j), j);
          charges[i][j] = charge(membrane[j], x);
          membrane[j] = charges[i][j] * (1.f - fire(charges[i][j]));
        }
      // The input and the previous membrane each make half the charge: their gradients are equal.
      for (int i = length - 1; i >= 0; --i)
        for (int j = 0; j < slab.vectors(); ++j) {
          const int64_t at = slab.at(begin + i, shape.time, j);
          const Vec charged = charges[i][j], z = PI * (charged - 1.f), slope = 1.f / (1.f + z * z);
          const Vec through_reset = after[j] * (1.f - fire(charged) - charged * slope);
          after[j] = 0.5f * (slab.load(grad_spikes + at, j) * slope + through_reset);
          slab.store(grad_input + at, j, after[j]);
        }
    }
    for (int j = 0; j < slab.vectors(); ++j) slab.store(grad_state + slab.at(0, 1, j), j, after[j]);
  });
}
