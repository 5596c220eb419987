// Single instructions that CUDA C++ has no name for. Other compilers, and cards that lack one,
// take the formula beside it.
#pragma once

// Unlike __expf, it spends no instructions on denormal results: they become zero.
__device__ inline float fast_exp(float x) {
#if defined(__CUDA_ARCH__)
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
#else
  const float power = __expf(x);
  return power < 0x1p-126f ? 0.f : power;
#endif
}

__device__ inline float reciprocal(float x) {
#if defined(__CUDA_ARCH__)
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
#else
  return 1.f / x;
#endif
}

__device__ inline float fast_sqrt(float x) {
#if defined(__CUDA_ARCH__)
  float root;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
#else
  return sqrtf(x);
#endif
}
