// Cross-entropy, logit penalty and their gradient for CPUs, written over the logits. The formulas
// are in rwkvtrain/ops/reference.py.
#include "common.h"

extern "C" void cross_entropy_forward(Shape shape, float* logits, const int64_t* targets,
                                      float* results, int vocab_size, float penalty,
                                      const float* scale_at) {
  const float scale = scale_at ? *scale_at : 0.f;
  for_each_task(shape.time, shape.threads, [=](int64_t token) {
    float *row = logits + token * shape.channels, *result = results + 2 * token;
    const int64_t target = targets[token];
    if (scale_at) std::fill(row + (target < 0 ? 0 : vocab_size), row + shape.channels, 0.f);
    if (target < 0 || target >= vocab_size) {
      result[0] = result[1] = target < 0 ? 0.f : NAN;
      return;
    }
    Vec tops = splat(-INFINITY), sums = {};
    for_each_vector(vocab_size, [&](int at, int n) {
      tops = larger(load(row + at, n, -INFINITY), tops);
    });
    float top = tops[0];
    for (int i = 1; i < WIDTH; ++i) top = std::max(top, tops[i]);
    const float wanted = row[target];
    const int likeliest = std::find(row, row + vocab_size - 1, top) - row;
    for_each_vector(vocab_size, [&](int at, int n) {
      const Vec weights = exp(load(row + at, n, -INFINITY) - top);
      sums += weights;
      if (scale_at) store(row + at, n, weights);
    });
    const float sum = sum_of(sums), factor = scale / sum;
    result[0] = std::log(sum) + (top - wanted);
    result[1] = top * top;
    if (!scale_at) return;
    for_each_vector(vocab_size, [=](int at, int n) { store(row + at, n, load(row + at, n) * factor); });
    row[target] -= scale;
    row[likeliest] += 2.f * penalty * top * scale;
  });
}
