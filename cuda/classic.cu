// WKV-4 in the classic design, for `rwkvtrain bench` to compare with; training never uses it.
//
// One thread takes one channel through all of time, in fp32, with the gate left to torch. Backward
// keeps three numbers per step in local memory. It starts from an empty state.
#include "common.cuh"

struct Average {
  float numerator = 0.f, denominator = 0.f, top = -1e38f;

  // The output, and the logarithm of its denominator.
  __device__ float read(float k, float v, float u, float& log_total) const {
    const float peak = fmaxf(top, k + u), past = __expf(top - peak), now = __expf(k + u - peak);
    const float total = past * denominator + now;
    log_total = peak + logf(total);
    return __fdividef(past * numerator + now * v, total);
  }

  // Decays the sums, and adds (a, b) times exp(exponent). Returns the factor on the old sums.
  __device__ float add(float w, float exponent, float a, float b) {
    const float peak = fmaxf(top + w, exponent);
    const float past = __expf((top - peak) + w), now = __expf(exponent - peak);
    numerator = past * numerator + now * a, denominator = past * denominator + now * b, top = peak;
    return past;
  }
};

extern "C" __global__ void __launch_bounds__(32)
    classic_forward(LaunchRange launch, const float* __restrict__ decay,
                    const float* __restrict__ bonus, const float* __restrict__ key,
                    const float* __restrict__ value, float* __restrict__ output) {
  const TileIndex where(launch);
  const float w = decay[where.channel], u = bonus[where.channel];
  Average sums;
  for (int t = 0; where.has(t); ++t) {
    const float k = key[where.at(t)], v = value[where.at(t)];
    float unused;
    output[where.at(t)] = sums.read(k, v, u, unused);
    sums.add(w, k, v, 1.f);
  }
}

extern "C" __global__ void __launch_bounds__(32)
    classic_backward(LaunchRange launch, const float* __restrict__ decay,
                     const float* __restrict__ bonus, const float* __restrict__ key,
                     const float* __restrict__ value, const float* __restrict__ grad_output,
                     float* __restrict__ grad_decay, float* __restrict__ grad_bonus,
                     float* __restrict__ grad_key, float* __restrict__ grad_value) {
  const TileIndex where(launch);
  if (!where.live) return;
  const float w = decay[where.channel], u = bonus[where.channel];
  float outputs[T_MAX], log_totals[T_MAX], grads[T_MAX];
  float by_w_numerator = 0.f, by_w_denominator = 0.f, grad_w = 0.f, grad_u = 0.f;
  Average sums;
  for (int t = 0; where.has(t); ++t) {
    const float k = key[where.at(t)], v = value[where.at(t)];
    float log_total;
    const float g = grads[t] = grad_output[where.at(t)];
    const float y = outputs[t] = sums.read(k, v, u, log_total);
    log_totals[t] = log_total;
    grad_w += g * __expf(sums.top - log_total) * (by_w_numerator - y * by_w_denominator);
    grad_u += g * __expf(k + u - log_total) * (v - y);
    by_w_numerator += sums.numerator, by_w_denominator += sums.denominator;
    const float past = sums.add(w, k, v, 1.f);
    by_w_numerator *= past, by_w_denominator *= past;
  }
  grad_decay[where.in_row(0, 1)] = grad_w;
  grad_bonus[where.in_row(0, 1)] = grad_u;

  Average later;
  for (int t = where.length - 1; t >= 0; --t) {
    const float k = key[where.at(t)], v = value[where.at(t)];
    const float now = grads[t] * __expf(k + u - log_totals[t]), reach = __expf(k + later.top);
    grad_value[where.at(t)] = now + reach * later.numerator;
    grad_key[where.at(t)] =
        now * (v - outputs[t]) + reach * (v * later.numerator - later.denominator);
    later.add(w, -log_totals[t], grads[t], grads[t] * outputs[t]);
  }
}
