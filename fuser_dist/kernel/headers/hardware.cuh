// What C++ cannot say: the block's shared memory, and conversions of half types.
#pragma once

// TMA's swizzles repeat every 1024 bytes.
extern __shared__ __align__(1024) unsigned char shared_memory[];

// Both round to nearest even, and put `low` in the low half.
__device__ inline unsigned pack_bfloat16(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  const auto rounded = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  pair = rounded(high) << 16 | rounded(low);
#endif
  return pair;
}

__device__ inline unsigned pack_float16(float low, float high) {
  unsigned pair;
  asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ inline float widen_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
