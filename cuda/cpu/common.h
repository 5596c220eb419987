// What the CPU kernels share: vectors of the machine's width, and the split of work over threads.
//
// rwkvtrain/ops/cpu.py defines SAVE_EVERY: forward saves the state once in that many steps, and
// backward rebuilds the steps between.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#if defined(__SSE__)
#include <xmmintrin.h>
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
  int batch, time, channels, threads;
};

inline Vec splat(float x) { return Vec{} + x; }
inline Vec select(IntVec mask, Vec yes, Vec no) {
  return (Vec)((mask & (IntVec)yes) | (~mask & (IntVec)no));
}
inline Vec larger(Vec a, Vec b) { return select(a > b, a, b); }
inline Vec minus_abs(Vec x) { return (Vec)((IntVec)x | INT32_MIN); }

// exp(x) for x up to 88, within 2 ulp. It is zero below -87, and NaN stays NaN.
inline Vec exp(Vec x) {
  constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const Vec shifted = x * 1.44269504f + ROUNDER, power = shifted - ROUNDER;
  const Vec r = (x - power * 0.693145751953125f) - power * 1.42860682e-6f;  // ln 2 in two parts
  Vec series = r * (1.f / 5040) + 1.f / 720;
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  const Vec scale = (Vec)((((IntVec)shifted + 127) & 0xff) << 23);
  return select(x < -87.f, Vec{}, series * scale);
}

inline Vec sigmoid(Vec x) {
  const Vec small = exp(minus_abs(x));
  return select(x < 0.f, small, splat(1.f)) / (1.f + small);
}

constexpr int SLAB_VECTORS = 256 / WIDTH;

// Up to 256 neighbouring channels of one row. A thread takes a slab through all of time, so it
// reads whole cache lines in runs and keeps its state in the first-level cache.
struct Slab {
  int64_t batch;
  int first, count, channels;

  int vectors() const { return (count + WIDTH - 1) / WIDTH; }
  // Index of vector `j` in a tensor shaped (batch, rows, channels).
  int64_t at(int row, int rows, int j) const {
    return (batch * rows + row) * channels + first + j * WIDTH;
  }
  Vec load(const float* from, int j) const {
    Vec x;
    if (__builtin_expect((j + 1) * WIDTH <= count, 1)) {
      std::memcpy(&x, from, sizeof x);
      return x;
    }
    Vec partial = {};
    std::memcpy(&partial, from, (count - j * WIDTH) * sizeof(float));
    return partial;
  }
  void store(float* to, int j, Vec x) const {
    if (__builtin_expect((j + 1) * WIDTH <= count, 1)) {
      std::memcpy(to, &x, sizeof x);
      return;
    }
    const Vec partial = x;
    std::memcpy(to, &partial, (count - j * WIDTH) * sizeof(float));
  }
};

// Decaying states pass through the denormal range, where x86 arithmetic is very slow.
struct FlushDenormals {
#if defined(__SSE__)
  const unsigned before = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(before | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before); }
#endif
};

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Channels are independent, so results do not depend on the number of threads.
template <typename Work>
void for_each_slab(Shape shape, Work work) {
  int per_row = ceil_div(shape.channels, SLAB_VECTORS * WIDTH);
  const int most_per_row = ceil_div(shape.channels, 32);
  while (per_row < most_per_row && shape.batch * per_row % shape.threads != 0) ++per_row;
  const int size = ceil_div(ceil_div(shape.channels, per_row), 16) * 16;
  per_row = ceil_div(shape.channels, size);
#pragma omp parallel for num_threads(shape.threads) schedule(static) if (shape.time > 1)
  for (int task = 0; task < shape.batch * per_row; ++task) {
    [[maybe_unused]] const FlushDenormals flush;
    const int first = task % per_row * size;
    work(Slab{task / per_row, first, std::min(size, shape.channels - first), shape.channels});
  }
}
