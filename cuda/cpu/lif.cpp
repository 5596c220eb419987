// SpikeGPT's leaky integrate-and-fire neuron for CPUs, with the gate before it. The formulas are in
// rwkvtrain/ops/reference.py.
#include "common.h"

namespace {

constexpr float PI = 3.14159265358979f;

inline Vec charge(Vec membrane, Vec input) { return membrane + (input - membrane) * 0.5f; }
inline Vec fire(Vec charged) { return select(charged >= 1.f, splat(1.f), Vec{}); }

template <bool GATED>
void forward(Shape shape, const float* first_state, float* state, float* saved,
             const Element* value, const Element* gate, Element* spikes) {
  const int saves = ceil_div(shape.time, SAVE_EVERY);
  for_each_slab(shape, [=](const Slab slab) {
    const int ahead = STEPS_AHEAD * slab.channels;
    Vec membrane[SLAB_VECTORS];
    slab.load_row(membrane, first_state, 0, 1);
    for (int t = 0; t < slab.sequence.length; ++t) {
      if (t % SAVE_EVERY == 0) slab.store_row(saved, t / SAVE_EVERY, saves, membrane);
      slab.for_each_vector([&](int j, int c, int n) {
        const int64_t at = slab.at_step(t) + c;
        prefetch(value + at, ahead), prefetch(spikes + at, ahead);
        if constexpr (GATED) prefetch(gate + at, ahead);
        Vec current = load(value + at, n);
        if constexpr (GATED) current *= sigmoid(load(gate + at, n));
        const Vec charged = charge(membrane[j], current), spike = fire(charged);
        // A charge that has overflowed gives NaN, where a spike alone would hide it.
        store(spikes + at, n, spike + 0.f * charged);
        membrane[j] = charged * (1.f - spike);
      });
    }
    slab.store_row(state, 0, 1, membrane);
  });
}

template <bool GATED>
void backward(Shape shape, const float* grad_last, float* grad_state, const float* saved,
              const Element* value, const Element* gate, const Element* grad_output,
              Element* grad_value, Element* grad_gate) {
  const int saves = ceil_div(shape.time, SAVE_EVERY);
  for_each_slab(shape, [=](const Slab slab) {
    const int span_before = -SAVE_EVERY * slab.channels;
    Vec charges[SAVE_EVERY][SLAB_VECTORS], sigmoid_gates[SAVE_EVERY][SLAB_VECTORS];
    Vec membrane[SLAB_VECTORS], after[SLAB_VECTORS];
    slab.load_row(after, grad_last, 0, 1);
    for (int save = (slab.sequence.length - 1) / SAVE_EVERY; save >= 0; --save) {
      const int begin = save * SAVE_EVERY;
      const int length = std::min(SAVE_EVERY, slab.sequence.length - begin);
      slab.load_row(membrane, saved, save, saves);
      // Each of the two loops fetches what the other is about to need.
      for (int i = 0; i < length; ++i)
        slab.for_each_vector([&](int j, int c, int n) {
          const int64_t at = slab.at_step(begin + i) + c;
          prefetch(grad_output + at, 0), prefetch(grad_value + at, 0);
          if constexpr (GATED) prefetch(grad_gate + at, 0);
          Vec current = load(value + at, n);
          if constexpr (GATED) current *= sigmoid_gates[i][j] = sigmoid(load(gate + at, n));
          charges[i][j] = charge(membrane[j], current);
          membrane[j] = charges[i][j] * (1.f - fire(charges[i][j]));
        });
      // The current and the previous membrane each make half the charge: equal gradients.
      for (int i = length - 1; i >= 0; --i)
        slab.for_each_vector([&](int j, int c, int n) {
          const int64_t at = slab.at_step(begin + i) + c;
          prefetch(value + at, span_before);
          if constexpr (GATED) prefetch(gate + at, span_before);
          const Vec charged = charges[i][j], z = PI * (charged - 1.f);
          const Vec surrogate = 1.f / (1.f + z * z);
          const Vec through_reset = after[j] * (1.f - fire(charged) - charged * surrogate);
          Vec grad = after[j] = 0.5f * (load(grad_output + at, n) * surrogate + through_reset);
          if constexpr (GATED) {
            grad *= sigmoid_gates[i][j];
            store(grad_gate + at, n, grad * load(value + at, n) * (1.f - sigmoid_gates[i][j]));
          }
          store(grad_value + at, n, grad);
        });
    }
    slab.store_row(grad_state, 0, 1, after);
  });
}

}  // namespace

extern "C" void lif_forward(Shape shape, const float* first_state, float* state, float* saved,
                            const Element* current, Element* spikes) {
  forward<false>(shape, first_state, state, saved, current, nullptr, spikes);
}

extern "C" void gated_lif_forward(Shape shape, const float* first_state, float* state, float* saved,
                                  const Element* value, const Element* gate, Element* spikes) {
  forward<true>(shape, first_state, state, saved, value, gate, spikes);
}

extern "C" void lif_backward(Shape shape, const float* grad_last, float* grad_state,
                             const float* saved, const Element* current, const Element* grad_output,
                             Element* grad_current) {
  backward<false>(shape, grad_last, grad_state, saved, current, nullptr, grad_output, grad_current,
                  nullptr);
}

extern "C" void gated_lif_backward(Shape shape, const float* grad_last, float* grad_state,
                                   const float* saved, const Element* value, const Element* gate,
                                   const Element* grad_output, Element* grad_value,
                                   Element* grad_gate) {
  backward<true>(shape, grad_last, grad_state, saved, value, gate, grad_output, grad_value,
                 grad_gate);
}
