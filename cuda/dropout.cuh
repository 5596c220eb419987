// Dropout's mask, a hash of index and seed. The formula is in rwkvtrain/ops/reference.py.
#pragma once

struct DropoutMask {
  unsigned seed, drop_below;
  float scale;

  __device__ static unsigned fmix32(unsigned bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
  }

  __device__ float applied(float x, unsigned index) const {
    const unsigned draw = fmix32(fmix32(index) ^ seed) >> 8;
    // Never fused with an addition, so that a kernel goes on with the very value that it stores.
    return __fmul_rn(x, draw >= drop_below ? scale : 0.f);
  }
};
