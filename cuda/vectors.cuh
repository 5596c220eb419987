// Loads and stores of up to 16 bytes at once, and sums by warp shuffles.
//
// A vector is a few neighbouring elements. A source that includes this is built in two ways. With
// ALIGNED, the width is a whole number of vectors and all tensors start on 16 bytes, so a vector is
// either whole or absent. Without it, elements move one by one.
#pragma once
#include "common.cuh"

#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = ~0u;

// N elements as they lie in memory. Those of 16 bits stay in pairs, and so fill their registers.
template <typename Stored, int N>
struct alignas(sizeof(Stored) * N) Vector {
  static constexpr int PER_WORD = 4 / sizeof(Stored);
  unsigned words[N / PER_WORD];
};

__device__ inline unsigned bits_of(float x) { return __float_as_uint(x); }
__device__ inline unsigned bits_of(unsigned short x) { return x; }

// `count` is the number of elements that exist from `from` on. The others are zero.
template <int N, typename Stored>
__device__ inline Vector<Stored, N> read_vector(const Stored* from, int count) {
  using Read = Vector<Stored, N>;
  Read vector = {};
  if constexpr (ALIGNED) {
    if (count > 0) vector = *reinterpret_cast<const Read*>(from);
  } else {
    EACH(i, N) {
      if (i < count)
        vector.words[i / Read::PER_WORD] |= bits_of(from[i]) << i % Read::PER_WORD * 16;
    }
  }
  return vector;
}

template <int N, typename Stored>
__device__ inline void write_vector(Stored* to, const Vector<Stored, N>& vector, int count) {
  if constexpr (ALIGNED) {
    if (count > 0) *reinterpret_cast<Vector<Stored, N>*>(to) = vector;
  } else if constexpr (sizeof(Stored) == 4) {
    EACH(i, N) if (i < count) to[i] = __uint_as_float(vector.words[i]);
  } else {
    EACH(i, N) if (i < count) to[i] = Stored(vector.words[i / 2] >> i % 2 * 16);
  }
}

template <int N, typename Stored>
__device__ inline void from_vector(float (&to)[N], const Vector<Stored, N>& vector) {
  EACH(i, N) {
    if constexpr (sizeof(Stored) == 4) to[i] = __uint_as_float(vector.words[i]);
    else to[i] = to_float(Stored(vector.words[i / 2] >> i % 2 * 16));
  }
}

__device__ inline unsigned to_element_pair(float low, float high) {
#if defined(ELEMENT_BFLOAT16) && __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return bits_of(to_element(low)) | bits_of(to_element(high)) << 16;
#endif
}

template <typename Stored, int N>
__device__ inline Vector<Stored, N> to_vector(const float (&from)[N]) {
  Vector<Stored, N> vector;
  if constexpr (sizeof(Stored) == 4) {
    EACH(i, N) vector.words[i] = bits_of(from[i]);
  } else {
    EACH(i, N / 2) vector.words[i] = to_element_pair(from[2 * i], from[2 * i + 1]);
  }
  return vector;
}

template <int N, typename Stored>
__device__ inline void load(float (&to)[N], const Stored* from, int count) {
  from_vector(to, read_vector<N>(from, count));
}

template <int N, typename Stored>
__device__ inline void store(Stored* to, const float (&from)[N], int count) {
  write_vector(to, to_vector<Stored>(from), count);
}

// A tensor that is null stands for zeros.
template <int N, typename Stored>
__device__ inline void load_optional(float (&to)[N], const Stored* tensor, long long at,
                                     int count) {
  load(to, tensor + at, tensor ? count : 0);
}

// Whether element `i` of a vector exists.
__device__ inline bool exists(int i, int count) { return (ALIGNED ? 0 : i) < count; }

// Over each group of GROUP neighbouring lanes. The whole warp has to call this.
template <int GROUP>
__device__ inline float lane_sum(float x) {
#pragma unroll
  for (int mask = GROUP / 2; mask > 0; mask /= 2) x += __shfl_xor_sync(ALL_LANES, x, mask);
  return x;
}
