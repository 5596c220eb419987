// The ops that look at one head of one token. Each has PARAMETERS per-channel rows `p`, INPUTS
// `x` and OUTPUTS `y`. Backward adds to `gp` and sets `gx`. Some take x[0] in fp32.
//
// The including file supplies V, a value for each of the head's channels, with arithmetic,
// `sigmoid` and `sum`; and `rsqrt_of`.
#pragma once

// RWKV-6's ddlerp. p: maa_w to maa_g. x: the token, the one before, and what is added to each maa.
struct Ddlerp {
  static constexpr int PARAMETERS = 5, INPUTS = 7, OUTPUTS = 5, FIRST_IN_FP32 = false;

  DEVICE static void forward(const V* p, const V* x, V* y) {
    UNROLL for (int j = 0; j < 5; ++j) y[j] = x[0] + (x[1] - x[0]) * (p[j] + x[2 + j]);
  }

  DEVICE static void backward(const V* p, const V* x, const V* gy, V* gp, V* gx) {
    gx[0] = gx[1] = V{};
    UNROLL for (int j = 0; j < 5; ++j) {
      const V to_before = gy[j] * (p[j] + x[2 + j]);
      gx[0] += gy[j] - to_before;
      gx[1] += to_before;
      gx[2 + j] = gy[j] * (x[1] - x[0]);
      gp[j] += gx[2 + j];
    }
  }
};

// p: a0, k_k, k_a. x: k, and a before its bias and sigmoid. y: the new k, kk, and kk * a.
struct KUpdate {
  static constexpr int PARAMETERS = 3, INPUTS = 2, OUTPUTS = 3, FIRST_IN_FP32 = false;
  static constexpr float FLOOR = 1e-24f;

  DEVICE static void forward(const V* p, const V* x, V* y) {
    const V a = sigmoid(p[0] + x[1]), scaled = x[0] * p[1];
    y[0] = x[0] * (1.f + (a - 1.f) * p[2]);
    y[1] = scaled * rsqrt_of(fmaxf(sum(scaled * scaled), FLOOR));
    y[2] = y[1] * a;
  }

  DEVICE static void backward(const V* p, const V* x, const V* gy, V* gp, V* gx) {
    const V a = sigmoid(p[0] + x[1]), scaled = x[0] * p[1];
    const float square = sum(scaled * scaled), inverse = rsqrt_of(fmaxf(square, FLOOR));
    const V kk = scaled * inverse, grad_kk = gy[1] + gy[2] * a;
    const float along = sum(grad_kk * kk);
    const V grad_scaled = (grad_kk - kk * (square > FLOOR ? along : 0.f)) * inverse;
    gx[0] = grad_scaled * p[1] + gy[0] * (1.f + (a - 1.f) * p[2]);
    gx[1] = (gy[2] * kk + gy[0] * x[0] * p[2]) * a * (1.f - a);
    gp[0] += gx[1];
    gp[1] += grad_scaled * x[0];
    gp[2] += gy[0] * x[0] * (a - 1.f);
  }
};

// p: v0. x: v, v_first, and the gate before its bias and sigmoid.
struct ValueResidual {
  static constexpr int PARAMETERS = 1, INPUTS = 3, OUTPUTS = 1, FIRST_IN_FP32 = false;

  DEVICE static void forward(const V* p, const V* x, V* y) {
    y[0] = x[0] + (x[1] - x[0]) * sigmoid(p[0] + x[2]);
  }

  DEVICE static void backward(const V* p, const V* x, const V* gy, V* gp, V* gx) {
    const V gate = sigmoid(p[0] + x[2]);
    gx[1] = gy[0] * gate;
    gx[0] = gy[0] - gx[1];
    gx[2] = gx[1] * (x[1] - x[0]) * (1.f - gate);
    gp[0] += gx[2];
  }
};

// p: the norm's weight and bias, and the bonus. x: the recurrence's output, r, k, v and the gate.
// RWKV-6 adds the bonus before the norm and gates through SiLU; RWKV-7 adds it after.
template <int VERSION>
struct GatedGroupNorm {
  static constexpr int PARAMETERS = 3, INPUTS = 5, OUTPUTS = 1, FIRST_IN_FP32 = true;
  static constexpr float EPS = 64e-5f, PER_CHANNEL = 1.f / SIZE;
  float bonus, rstd;
  V x_hat, ungated;

  DEVICE GatedGroupNorm(const V* p, const V* x) : bonus(sum(x[1] * x[2] * p[2])) {
    const V input = VERSION == 6 ? x[0] + x[3] * bonus : x[0];
    const V centred = input - sum(input) * PER_CHANNEL;
    rstd = rsqrt_of(sum(centred * centred) * PER_CHANNEL + EPS);
    x_hat = centred * rstd;
    ungated = x_hat * p[0] + p[1];
    if (VERSION == 7) ungated += x[3] * bonus;
  }

  DEVICE static void forward(const V* p, const V* x, V* y) {
    y[0] = GatedGroupNorm(p, x).ungated * (VERSION == 6 ? x[4] * sigmoid(x[4]) : x[4]);
  }

  DEVICE static void backward(const V* p, const V* x, const V* gy, V* gp, V* gx) {
    const GatedGroupNorm own(p, x);
    V grad = gy[0] * x[4];
    gx[4] = gy[0] * own.ungated;
    if (VERSION == 6) {
      const V sigmoid_gate = sigmoid(x[4]);
      grad = grad * sigmoid_gate;
      gx[4] = gx[4] * sigmoid_gate * (1.f + x[4] * (1.f - sigmoid_gate));
    }
    gp[0] += grad * own.x_hat;
    gp[1] += grad;
    const V grad_x_hat = grad * p[0];
    const float grad_sum = sum(grad_x_hat), grad_dot = sum(grad_x_hat * own.x_hat);
    gx[0] = (grad_x_hat - (grad_sum + own.x_hat * grad_dot) * PER_CHANNEL) * own.rstd;
    const V grad_added = VERSION == 6 ? gx[0] : grad;
    const float grad_bonus = sum(grad_added * x[3]);
    gx[1] = x[2] * p[2] * grad_bonus;
    gx[2] = x[1] * p[2] * grad_bonus;
    gx[3] = grad_added * own.bonus;
    gp[2] += x[1] * x[2] * grad_bonus;
  }
};

#define EACH_PER_TOKEN_OP(DO)              \
  DO(ddlerp, Ddlerp)                       \
  DO(k_update, KUpdate)                    \
  DO(value_residual, ValueResidual)        \
  DO(gated_group_norm6, GatedGroupNorm<6>) \
  DO(gated_group_norm7, GatedGroupNorm<7>)
