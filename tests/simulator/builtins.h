// CUDA's keywords and built-in functions, for g++.
#pragma once
#include "simulator.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

inline void __syncthreads() { simulator::barrier(0, blockDim.x); }
inline void __syncwarp() { simulator::sync_group(32); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  simulator::publish(&value);
  __syncwarp();
  const T other = *static_cast<const T*>(simulator::peek(threadIdx.x / 32 * 32 + lane % 32));
  __syncwarp();
  return other;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}

inline bool __any_sync(unsigned, bool condition) {
  simulator::publish(&condition);
  __syncwarp();
  bool any = false;
  for (int lane = 0; lane < 32; ++lane)
    any |= *static_cast<const bool*>(simulator::peek(threadIdx.x / 32 * 32 + lane));
  __syncwarp();
  return any;
}

// Fibers switch only where they wait, so every statement is atomic.
#define ATOMIC(name, update)                           \
  template <class T>                                   \
  T name(T* memory, decltype(+*memory) value) {        \
    const T old = *memory;                             \
    *memory = update;                                  \
    return old;                                        \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
ATOMIC(atomicMax, old > value ? old : value)
ATOMIC(atomicMin, old < value ? old : value)
#undef ATOMIC

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline float __fdividef(float a, float b) { return a / b; }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

#define UNARY(name)                                              \
  inline float name(float x) { return __builtin_##name##f(x); }  \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                         \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }  \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos)
UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(fabs) UNARY(floor)
UNARY(lgamma) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(nearbyint) UNARY(rint)
UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(trunc)
BINARY(atan2) BINARY(copysign) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(hypot) BINARY(pow)
#undef UNARY
#undef BINARY

template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }
template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

// One of the runner's arguments, as whatever type the kernel's parameter has.
struct SimulatedArgument {
  void* bytes;
  template <class T> operator T() const { return *static_cast<T*>(bytes); }
};
