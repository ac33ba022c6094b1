// What C++ cannot say: the block's shared memory, conversions of half types, waits and traps.
#pragma once

// TMA's swizzles repeat every 1024 bytes.
extern __shared__ __align__(1024) unsigned char shared_memory[];

__device__ inline unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

template <int Threads>
__device__ inline void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

__device__ inline void prefetch(const void* memory) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(memory));
}

__device__ inline float maximum_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

__device__ inline float minimum_or_nan(float a, float b) {
  float smaller;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
  return smaller;
}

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

// Before sm_90 there is no sum of these but a product with one.
__device__ inline unsigned add_bfloat16_pairs(unsigned a, unsigned b) {
  unsigned sums;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sums) : "r"(a), "r"(0x3f803f80), "r"(b));
  return sums;
}

__device__ inline unsigned add_float16_pairs(unsigned a, unsigned b) {
  unsigned sums;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sums) : "r"(a), "r"(b));
  return sums;
}

// Both return the counter as it was. Whoever then sees their count also sees the stores before it.
__device__ inline unsigned add_after_stores(unsigned* counter, unsigned count) {
  unsigned before;
  asm volatile("atom.release.gpu.add.u32 %0, [%1], %2;"
               : "=r"(before) : "l"(counter), "r"(count) : "memory");
  return before;
}

__device__ inline unsigned increment_in_order(unsigned* counter, unsigned last) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
               : "=r"(before) : "l"(counter), "r"(last) : "memory");
  return before;
}

// Spins until the counter's top bit is no longer what it was `before`.
__device__ inline void wait_for_flip(const unsigned* counter, unsigned before) {
  unsigned now;
  do {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
  } while (int(now ^ before) >= 0);
}

// Hopper adds four floats in one atomic instruction.
__device__ inline void atomic_add_four(float* memory, const float* values) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(memory), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
#else
  for (int i = 0; i < 4; ++i) atomicAdd(memory + i, values[i]);
#endif
}

__device__ inline void atomic_add_two(float* memory, const float* values) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(memory), "f"(values[0]),
               "f"(values[1]) : "memory");
#else
  for (int i = 0; i < 2; ++i) atomicAdd(memory + i, values[i]);
#endif
}

// Ends the kernel with an error, as torch's own indexing kernels do.
__device__ inline void fail_out_of_range() {
  __assertfail("index out of range", "fuser_dist", 0, "generated kernel", 1);
  __builtin_unreachable();
}

__device__ inline float widen_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// The special function unit: one instruction each, good to about 22 bits.
#define APPROXIMATE(name, instruction)                         \
  __device__ inline float approximate_##name(float x) {        \
    float y;                                                   \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x));            \
    return y;                                                  \
  }
APPROXIMATE(exp2, "ex2.approx.ftz.f32")
APPROXIMATE(reciprocal, "rcp.approx.ftz.f32")
// This one scales a subnormal operand first.
APPROXIMATE(log2, "lg2.approx.f32")
