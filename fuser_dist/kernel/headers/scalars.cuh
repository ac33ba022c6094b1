// The scalar types, under torch's names. NVRTC has neither <cstdint> nor cuda_bf16.h.
#pragma once
#include <hardware.cuh>

using int8 = signed char;
using int16 = short;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

struct bfloat16 {
  uint16 bits;
  bfloat16() = default;
  __device__ explicit bfloat16(float value) : bits(pack(value, 0)) {}
  __device__ explicit operator float() const { return __uint_as_float(uint32(bits) << 16); }
  __device__ static uint32 pack(float low, float high) { return pack_bfloat16(low, high); }
};

struct float16 {
  uint16 bits;
  float16() = default;
  __device__ explicit float16(float value) : bits(pack(value, 0)) {}
  __device__ explicit operator float() const { return widen_float16(bits); }
  __device__ static uint32 pack(float low, float high) { return pack_float16(low, high); }
};

// Kernels only move these, and the alignment makes each move a single access.
struct alignas(8) complex64 {
  float real, imaginary;
};

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

template <class T>
__device__ inline T infinity() { return __uint_as_float(0x7f800000); }

template <class T>
__device__ inline T not_a_number() { return __uint_as_float(0x7fc00000); }

// As in torch, a NaN wins.
template <class T>
__device__ inline T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <class T>
__device__ inline T maximum(T a, T b) { return a > b || a != a ? a : b; }

#if __CUDA_ARCH__ >= 800
template <>
__device__ inline float maximum(float a, float b) { return maximum_or_nan(a, b); }
#endif

template <class T>
__device__ inline T shuffle_xor(T value, int bits) {
  return T(__shfl_xor_sync(0xffffffff, value, bits));
}

// The shuffle tells the compiler that a warp agrees, so that it may use uniform registers.
__device__ inline int warp_uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }

__device__ inline bool any_lane(bool condition) { return __any_sync(0xffffffff, condition); }

template <class T>
__device__ inline T* shared_array(int byte_offset) {
  return reinterpret_cast<T*>(shared_memory + byte_offset);
}
