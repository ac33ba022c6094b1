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
__device__ inline float minimum(float a, float b) { return minimum_or_nan(a, b); }

template <>
__device__ inline float maximum(float a, float b) { return maximum_or_nan(a, b); }
#endif

// Kernels only move and convert these. Codes past `Largest` are infinite or NaN, and a larger
// number becomes `Overflow`.
template <int Mantissa, uint32 Largest, uint32 Overflow>
struct float8 {
  static constexpr int shift = 23 - Mantissa, bias = (1 << (6 - Mantissa)) - 1;
  uint8 bits;
  float8() = default;

  __device__ explicit float8(float value) {
    const uint32 word = __float_as_uint(value), magnitude = word & 0x7fffffff;
    // The last digit of a sum with `ruler` is the last that is kept, so the sum rounds for us.
    const uint32 least = (128 - bias) << 23, most = (129 + bias) << 23;
    const uint32 power = minimum(maximum(magnitude & 0x7f800000, least), most);
    const uint32 ruler = power + (shift << 23);
    const float sum = __uint_as_float(magnitude) + __uint_as_float(ruler);
    const uint32 code = ((power - least) >> shift) + (__float_as_uint(sum) - ruler);
    bits = (word >> 24 & 0x80) | (value != value ? 0x7f : code > Largest ? Overflow : code);
  }

  __device__ explicit operator float() const {
    const uint32 sign = uint32(bits & 0x80) << 24, code = bits & 0x7f;
    const float scale = __uint_as_float((254 - bias) << 23);
    const uint32 special = code == 0x7c ? 0x7f800000 : 0x7fc00000;
    if (code > Largest) return __uint_as_float(sign | special);
    return __uint_as_float(sign | code << shift) * scale;
  }
};

using float8_e5m2 = float8<2, 0x7b, 0x7c>;
using float8_e4m3fn = float8<3, 0x7e, 0x7f>;
using float8_e4m3fn_saturating = float8<3, 0x7e, 0x7e>;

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
