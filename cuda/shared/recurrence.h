// WKV-5, 6 and 7: a matrix state per head, S[key][value], in registers.
//
// Holding it with one value channel per lane makes sums over keys local; holding it transposed
// makes sums over values local. So backward takes three passes, none with a reduction over lanes:
//   1  the state's gradient G backwards, by value: the gradients of v and of the initial state
//   2  S forwards, by key: the gradients of r and of the unit key
//   3  G backwards, by key: the gradients of k and of the decay
// The decay's gradient needs sum(G * S) at each step, which follows a scalar recurrence. Pass 2
// leaves an S every SPACING steps, at which pass 3 computes that sum afresh, so rounding
// errors do not build up. Forward keeps no state for backward but the first.
#pragma once

constexpr int CHUNK = 8;  // steps that are loaded together
static_assert(DECAYING_ANCHORS % CHUNK == 0 && ERASING_ANCHORS % CHUNK == 0,
              "an anchor has to end a chunk");

// `erased` is minus the state read at the unit key, and `erasing` the unit key times its rate.
struct Step {
  Row r, k, v, decay, unit, erasing, erased, grad_y, grad_erased, slope, joining, leaving;
};

template <int VERSION>
struct Recurrence {
  static constexpr bool RECURRENT = true, ERASES = VERSION == 7;
  static constexpr int SEQUENCES = VERSION == 5 ? 3 : VERSION == 6 ? 4 : 6;
  static constexpr int SPACING = ERASES ? ERASING_ANCHORS : DECAYING_ANCHORS;
  enum Input { R, K, VALUE, CHANGE, UNIT, ERASING, STATE = SEQUENCES, ERASED };
  enum Output { Y, NEW_STATE, GRAD_ERASED, JOINING, LEAVING, ANCHORS };

  // Runs `work(step, at)` over all steps, a staged chunk at a time. `more` stages a pass's own
  // rows, and `border(end)` runs where a chunk meets the step `end` after it.
  template <bool BACKWARDS, typename More, typename Border, typename Work>
  DEVICE static void walk(const Task& task, const float* table, const Pointers& in, Step* steps,
                          More more, Border border, Work work) {
    const V base = load(table + task.channel);
    const int chunks = (task.count + CHUNK - 1) / CHUNK;
    ROLLED for (int number = 0; number < chunks; ++number) {
      const int begin = (BACKWARDS ? chunks - 1 - number : number) * CHUNK;
      const int length = task.count - begin < CHUNK ? task.count - begin : CHUNK;
      sync();  // the last chunk is used up
      ROLLED for (int t = 0; t < length; ++t) {
        stage(steps[t], in, task.at(begin + t), base);
        more(steps[t], task.at(begin + t));
      }
      sync();  // this chunk is staged
      if (BACKWARDS) border(begin + length);
      ROLLED for (int turn = 0; turn < length; ++turn) {
        const int t = BACKWARDS ? length - 1 - turn : turn;
        work(steps[t], task.at(begin + t));
      }
      if (!BACKWARDS) border(begin + length);
    }
  }

  DEVICE static void stage(Step& step, const Pointers& in, long long at, V base) {
    const V r = load(in.sequence(R) + at), k = load(in.sequence(K) + at);
    const V v = load(in.sequence(VALUE) + at);
    const V z = VERSION == 5 ? base : base + load(in.sequence(CHANGE) + at);
    if (ERASES) {
      const V unit = load(in.sequence(UNIT) + at), erasing = load(in.sequence(ERASING) + at);
      const V open = sigmoid(z), logarithm = open * -0.60653066f;
      put(step.unit, unit), put(step.erasing, erasing);
      put(step.decay, exp_of(logarithm)), put(step.slope, logarithm * (1.f - open));
    } else {
      // From here on the decay is below 1e-8: its true slope is less than our rounding error.
      const V logarithm = 0.f - exp_of(where_below(80.f - z, 0.f, V{} + 80.f, z));
      put(step.decay, exp_of(logarithm)), put(step.slope, where_below(z, 3.f, logarithm, V{}));
    }
    put(step.r, r), put(step.k, k), put(step.v, v);
  }

  DEVICE static void forward(const Task& task, const float* table, const Pointers& in,
                             const Pointers& out) {
    SHARED Step steps[CHUNK];
    V state[SIZE];
    EACH_LANE(i) state[i] = load(in.wide(STATE) + task.in_row(i, SIZE));
    const auto nothing = [](auto&&...) {};
    walk<false>(task, table, in, steps, nothing, nothing, [&](const Step& step, long long at) {
      const V v = get(step.v);
      V erased = {}, y = {};
      if (ERASES) {
        EACH_LANE(i) erased += state[i] * step.unit[i];
        store(in.wide(ERASED) + at, erased = 0.f - erased);
      }
      EACH_LANE(i) {
        if (!ERASES) y += state[i] * step.r[i];
        state[i] = state[i] * step.decay[i] + v * step.k[i];
        if (ERASES) y += (state[i] += erased * step.erasing[i]) * step.r[i];
      }
      store(out.wide(Y) + at, y);
    });
    EACH_LANE(i) store(out.wide(NEW_STATE) + task.in_row(i, SIZE), state[i]);
  }

  DEVICE static void backward(const Task& task, const float* table, const Pointers& in,
                              const Pointers& work, float* grad_table, const Pointers& grads) {
    SHARED Step steps[CHUNK];
    V matrix[SIZE];
    const auto load_transposed = [&](const float* state) {
      EACH_LANE(j)
        matrix[j] = gather(state + task.in_row(0, SIZE) + j, task.channels);
    };
    const auto stage_gradient = [&](Step& step, long long at) {
      put(step.grad_y, load(work.wide(Y) + at));
    };
    const auto stage_by_key = [&](Step& step, long long at) {
      stage_gradient(step, at);
      if (ERASES) put(step.erased, load(in.wide(ERASED) + at));
      if (ERASES) put(step.grad_erased, load(work.wide(GRAD_ERASED) + at));
    };
    const auto anchor_at = [&](int end) -> float* {
      if (end % SPACING && end != task.count) return nullptr;
      const long long per_task = (task.count + SPACING - 1) / SPACING;
      const long long own = (task.batch * task.channels + task.channel) / SIZE * per_task;
      return work.wide(ANCHORS) + (own + (end - 1) / SPACING) * SIZE * SIZE;
    };

    EACH_LANE(i) matrix[i] = load(work.wide(NEW_STATE) + task.in_row(i, SIZE));
    walk<true>(task, table, in, steps, stage_gradient, [](int) {}, [&](const Step& step, long long at) {
      const V grad_y = get(step.grad_y);
      V grad_v = {}, grad_erased = {};
      EACH_LANE(i) {
        if (ERASES) grad_erased += (matrix[i] += grad_y * step.r[i]) * step.erasing[i];
        grad_v += matrix[i] * step.k[i];
        if (!ERASES) matrix[i] = matrix[i] * step.decay[i] + grad_y * step.r[i];
      }
      store(grads.sequence(VALUE) + at, grad_v);
      if (!ERASES) return;
      store(work.wide(GRAD_ERASED) + at, grad_erased);
      EACH_LANE(i)
        matrix[i] = matrix[i] * step.decay[i] - grad_erased * step.unit[i];
    });
    EACH_LANE(i) store(grads.wide(STATE) + task.in_row(i, SIZE), matrix[i]);

    load_transposed(in.wide(STATE));
    const auto drop_anchor = [&](int end) {
      if (float* anchor = anchor_at(end)) EACH_LANE(j) store(anchor + j * SIZE, matrix[j]);
    };
    walk<false>(task, table, in, steps, stage_by_key, drop_anchor, [&](const Step& step, long long at) {
      const V k = get(step.k), decay = get(step.decay), erasing = ERASES ? get(step.erasing) : k;
      V grad_r = {}, read = {};
      EACH_LANE(j) {
        if (ERASES) read += matrix[j] * step.grad_erased[j];
        else grad_r += matrix[j] * step.grad_y[j];
        matrix[j] = matrix[j] * decay + k * step.v[j];
        if (ERASES) grad_r += (matrix[j] += erasing * step.erased[j]) * step.grad_y[j];
      }
      store(grads.sequence(R) + at, grad_r);
      // What reading the state adds to sum(G * S): after the step's update, and before it.
      store(work.wide(ERASES ? JOINING : LEAVING) + at, get(step.r) * grad_r);
      if (ERASES) store(grads.sequence(UNIT) + at, 0.f - read);
      if (ERASES) store(work.wide(LEAVING) + at, 0.f - get(step.unit) * read);
    });

    load_transposed(work.wide(NEW_STATE));
    V product = {}, grad_base = {};
    const auto stage_terms = [&](Step& step, long long at) {
      stage_by_key(step, at);
      if (ERASES) put(step.joining, load(work.wide(JOINING) + at));
      put(step.leaving, load(work.wide(LEAVING) + at));
    };
    const auto use_anchor = [&](int end) {
      const float* anchor = anchor_at(end);
      if (!anchor) return;
      product = V{};
      EACH_LANE(j) product += matrix[j] * load(anchor + j * SIZE);
    };
    walk<true>(task, table, in, steps, stage_terms, use_anchor, [&](const Step& step, long long at) {
      const V r = get(step.r), decay = get(step.decay), unit = ERASES ? get(step.unit) : r;
      V grad_k = {}, grad_erasing = {};
      EACH_LANE(j) {
        if (ERASES) grad_erasing += (matrix[j] += r * step.grad_y[j]) * step.erased[j];
        grad_k += matrix[j] * step.v[j];
        matrix[j] = ERASES ? matrix[j] * decay - unit * step.grad_erased[j]
                           : matrix[j] * decay + r * step.grad_y[j];
      }
      store(grads.sequence(K) + at, grad_k);
      if (ERASES) store(grads.sequence(ERASING) + at, grad_erasing);
      if (ERASES) product += get(step.joining) - get(step.erasing) * grad_erasing;
      product = product - get(step.k) * grad_k;  // now the gradient of the decay's logarithm
      const V grad_z = product * get(step.slope);
      if (VERSION > 5) store(grads.sequence(CHANGE) + at, grad_z);
      grad_base += grad_z;
      product += get(step.leaving);
    });
    store(grad_table + task.in_row(0, 1), grad_base);
  }
};
