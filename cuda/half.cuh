// fp16 conversions as inline PTX, so that NVRTC needs no toolkit headers.
// The emulator in tests/ replaces this file.
#ifndef RWKVTRAIN_HALF_CUH
#define RWKVTRAIN_HALF_CUH

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#endif
