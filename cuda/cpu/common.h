// What the CPU kernels share: vectors of the machine's width, and the split of work over threads.
//
// rwkvtrain/ops/cpu.py defines SAVE_EVERY: forward saves the state once in that many steps, and
// backward rebuilds the steps between. BACKWARD_SLICE is the number of time steps in a task of
// token_shift.cpp.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "sequence.h"
#if defined(__SSE__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int WIDTH = 16;
#elif defined(__AVX2__)
constexpr int WIDTH = 8;
#else
constexpr int WIDTH = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * WIDTH)));
typedef int32_t IntVec __attribute__((vector_size(4 * WIDTH)));

// Tensors are shaped (batch, time, channels).
struct Shape {
  int batch, time, channels, size, threads;
  const int* cu_seqlens;  // see shared/sequence.h

  Sequence sequence(int64_t index) const { return {index, time, cu_seqlens}; }
};

inline Vec splat(float x) { return Vec{} + x; }
inline Vec select(IntVec mask, Vec yes, Vec no) {
  return (Vec)((mask & (IntVec)yes) | (~mask & (IntVec)no));
}
inline Vec maximum(Vec a, Vec b) { return select(a > b, a, b); }
inline Vec minus_abs(Vec x) { return (Vec)((IntVec)x | INT32_MIN); }

// exp(x) for x up to 88, within 2 ulp. It is zero below -87, and NaN stays NaN.
inline Vec exp(Vec x) {
  constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const Vec shifted = x * 1.44269504f + ROUNDER, power = shifted - ROUNDER;
  const Vec r = (x - power * 0.693145751953125f) - power * 1.42860682e-6f;  // ln 2 in two parts
  Vec series = r * (1.f / 5040) + 1.f / 720;
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * r + term;
  const Vec scale = (Vec)((((IntVec)shifted + 127) & 0xff) << 23);
  return select(x < -87.f, Vec{}, series * scale);
}

inline Vec sigmoid(Vec x) {
  const Vec small = exp(minus_abs(x));
  return select(x < 0.f, small, splat(1.f)) / (1.f + small);
}

inline Vec square_root(Vec x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < WIDTH; ++i) x[i] = std::sqrt(x[i]);
  return x;
#endif
}

inline float sum_of(Vec x) {
  float sum = 0.f;
  for (int i = 0; i < WIDTH; ++i) sum += x[i];
  return sum;
}

// The first `count` floats of a vector, which may be more than it holds. The rest is `filler`.
inline Vec load(const float* from, int count, float filler = 0.f) {
  if (__builtin_expect(count >= WIDTH, 1)) {
    Vec x;
    std::memcpy(&x, from, sizeof x);
    return x;
  }
  Vec partial = splat(filler);
  std::memcpy(&partial, from, count * sizeof(float));
  return partial;
}

inline void store(float* to, int count, Vec x) {
  if (__builtin_expect(count >= WIDTH, 1)) {
    std::memcpy(to, &x, sizeof x);
    return;
  }
  const Vec partial = x;
  std::memcpy(to, &partial, count * sizeof(float));
}

// Calls `work(first, count)` for each vector of a row. Whole vectors get a loop of their own,
// in which the compiler knows the count.
template <typename Work>
[[gnu::always_inline, gnu::flatten]] inline void for_each_vector(int length, Work work) {
  int first = 0;
  for (; first + WIDTH <= length; first += WIDTH) work(first, WIDTH);
  if (first < length) work(first, length - first);
}

constexpr int SLAB_VECTORS = 256 / WIDTH;

// Up to 256 neighbouring channels of one row. A thread takes a slab through all of time, so it
// reads whole cache lines in runs and keeps its state in the first-level cache.
struct Slab {
  Sequence sequence;
  int first, count, channels;

  int vectors() const { return (count + WIDTH - 1) / WIDTH; }
  // Index of vector `j` in a tensor shaped (batch, rows, channels).
  int64_t at(int row, int rows, int j) const {
    return (sequence.index * rows + row) * channels + first + j * WIDTH;
  }
  // The same at step `t` of the sequence.
  int64_t at_step(int t, int j) const {
    return (sequence.first + t) * channels + first + j * WIDTH;
  }
  Vec load(const float* from, int j) const { return ::load(from, count - j * WIDTH); }
  // From a tensor shaped (batch, 1, channels), which may be null for zeros.
  Vec load_optional(const float* tensor, int j) const {
    return tensor ? load(tensor + at(0, 1, j), j) : Vec{};
  }
  void store(float* to, int j, Vec x) const { ::store(to, count - j * WIDTH, x); }
};

constexpr unsigned FLUSH_BITS = 0x8040;

// Decaying states pass through the denormal range, where x86 arithmetic is very slow.
struct FlushDenormals {
#if defined(__SSE__)
  const unsigned before = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(before | FLUSH_BITS); }
  ~FlushDenormals() { _mm_setcsr(before); }
#endif
};

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <typename Work>
void for_each_task(int64_t tasks, Shape shape, Work work) {
  // Packed sequences differ in length, so there the threads take tasks in turn.
  [[maybe_unused]] const int64_t chunk = shape.cu_seqlens ? 1 : (tasks - 1) / shape.threads + 1;
#pragma omp parallel for num_threads(shape.threads) schedule(static, chunk) if (tasks > 1)
  for (int64_t task = 0; task < tasks; ++task) {
    [[maybe_unused]] const FlushDenormals flush;
    work(task);
  }
}

// Channels are independent, so results do not depend on the number of threads.
template <typename Work>
void for_each_slab(Shape shape, Work work) {
  int per_row = ceil_div(shape.channels, SLAB_VECTORS * WIDTH);
  const int max_per_row = ceil_div(shape.channels, 32);
  while (per_row < max_per_row && shape.batch * per_row % shape.threads != 0) ++per_row;
  const int size = ceil_div(ceil_div(shape.channels, per_row), 16) * 16;
  per_row = ceil_div(shape.channels, size);
  if (shape.time == 1) shape.threads = 1;
  for_each_task(shape.batch * per_row, shape, [&](int64_t task) {
    const int first = task % per_row * size;
    const Sequence sequence = shape.sequence(task / per_row);
    if (sequence.length)
      work(Slab{sequence, first, std::min(size, shape.channels - first), shape.channels});
  });
}
