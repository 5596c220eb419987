// Cross-entropy, logit penalty and their gradient for CPUs, written over the logits. The formulas
// are in rwkvtrain/ops/reference.py.
#include "common.h"

extern "C" void cross_entropy_forward(Shape shape, float* logits, const int64_t* targets,
                                      float* results, int vocab_size, float penalty,
                                      const float* grad_output) {
  const float scale = grad_output ? *grad_output : 0.f;
  for_each_task(shape.time, shape, [=](int64_t token) {
    float *row = logits + token * shape.channels, *result = results + 2 * token;
    const int64_t target = targets[token];
    if (grad_output) std::fill(row + (target < 0 ? 0 : vocab_size), row + shape.channels, 0.f);
    if (target < 0 || target >= vocab_size) {
      result[0] = result[1] = target < 0 ? 0.f : NAN;
      return;
    }
    Vec max_logits = splat(-INFINITY), sums = {};
    for_each_vector(vocab_size, [&](int at, int n) {
      max_logits = maximum(load(row + at, n, -INFINITY), max_logits);
    });
    float max_logit = max_logits[0];
    for (int i = 1; i < WIDTH; ++i) max_logit = std::max(max_logit, max_logits[i]);
    const float target_logit = row[target];
    const int argmax = std::find(row, row + vocab_size - 1, max_logit) - row;
    for_each_vector(vocab_size, [&](int at, int n) {
      const Vec weights = exp(load(row + at, n, -INFINITY) - max_logit);
      sums += weights;
      if (grad_output) store(row + at, n, weights);
    });
    const float sum = sum_of(sums), factor = scale / sum;
    result[0] = std::log(sum) + (max_logit - target_logit);
    result[1] = max_logit * max_logit;
    if (!grad_output) return;
    for_each_vector(vocab_size,
                    [=](int at, int n) { store(row + at, n, load(row + at, n) * factor); });
    row[target] -= scale;
    row[argmax] += 2.f * penalty * max_logit * scale;
  });
}
