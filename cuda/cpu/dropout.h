// Dropout's mask, a hash of place and seed. The formula is in rwkvtrain/ops/reference.py.
#pragma once
#include "common.h"

struct Mask {
  typedef uint32_t Bits __attribute__((vector_size(4 * WIDTH)));

  uint32_t seed;
  int drop_below;
  float scale;

  static Bits scrambled(Bits bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
  }

  // To a vector whose first element lies at `place`.
  Vec applied(Vec x, int64_t place) const {
    Bits lanes;
    for (int i = 0; i < WIDTH; ++i) lanes[i] = i;
    const IntVec draw = (IntVec)(scrambled(scrambled(lanes + uint32_t(place)) ^ seed) >> 8);
    return x * select(draw >= drop_below, splat(scale), Vec{});
  }
};
