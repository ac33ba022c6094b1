// Functions, mostly on the special function unit, for results that a half type will round.
//
// Each is right to 16 bits or more, wherever its result is a normal float. The unit's error is
// absolute near a function's zero, so a few terms of the series take over there.
#pragma once
#include <scalars.cuh>

constexpr float LOG2_E = 1.442695041f, LN_2 = 0.6931471806f, NEAR_ZERO = 0x1p-5f;

// A divisor that elements share is inverted once. The unit would flush a subnormal one, or its
// reciprocal. The correction makes x / x one, but would spoil zeros and infinities.
__device__ inline float quick_quotient(float a, float b) {
  const float scale = fabs(b) > 0x1p125f ? 0.25f : fabs(b) < 0x1p-126f ? 0x1p24f : 1.0f;
  const float dividend = a * scale, divisor = b * scale;
  const float reciprocal = approximate_reciprocal(divisor), rough = dividend * reciprocal;
  const float corrected = fmaf(fmaf(-divisor, rough, dividend), reciprocal, rough);
  return fabs(corrected) > 0 ? corrected : rough;
}

// A result below 2^-126 is zero.
__device__ inline float flushed_exp(float x) { return approximate_exp2(LOG2_E * x); }

__device__ inline float quick_exp(float x) {
  const float root = approximate_exp2(0.5f * LOG2_E * x);
  return root * root;
}

__device__ inline float quick_expm1(float x) {
  const float series = x * (1 + x * (0.5f + x * (1.0f / 6)));
  return fabs(x) < NEAR_ZERO ? series : flushed_exp(x) - 1;
}

__device__ inline float quick_logarithm(float x, float excess_over_one) {
  const float d = excess_over_one, series = d * (1 + d * (-0.5f + d * (1.0f / 3 - 0.25f * d)));
  return fabs(d) < NEAR_ZERO ? series : LN_2 * approximate_log2(x);
}

__device__ inline float quick_log(float x) { return quick_logarithm(x, x - 1); }
__device__ inline float quick_log1p(float x) { return quick_logarithm(1 + x, x); }

__device__ inline float quick_sigmoid(float x) {
  return approximate_reciprocal(1 + flushed_exp(-x));
}

__device__ inline float quick_tanh(float x) {
  const float series = x * (1 - x * x * (1.0f / 3));
  const float far = 1 - 2 * approximate_reciprocal(1 + approximate_exp2(2 * LOG2_E * x));
  return fabs(x) < NEAR_ZERO ? series : far;
}

// erfc(t) is 2^(-t p(t)), to within 3e-8. The fit of p is minimax up to t = 4.2, and grows beyond.
__device__ inline float quick_erf(float x) {
  const float t = fabs(x), series = x * (1.128379167f - 0.376126389f * x * x);
  float p = 5.14329221e-05f;
  p = p * t - 0.000493336248f;
  p = p * t + 0.00163646248f;
  p = p * t + 0.000549744245f;
  p = p * t - 0.0280730816f;
  p = p * t + 0.148408015f;
  p = p * t + 0.918429763f;
  p = p * t + 1.62790783f;
  return t < NEAR_ZERO ? series : copysign(1 - approximate_exp2(-t * p), x);
}

// CUDA's own take hundreds of instructions for a large angle, wherever they are inlined.
constexpr float LARGE_ANGLE = 1e5f;
__device__ __noinline__ inline float large_sin(float x) { return sin(x); }
__device__ __noinline__ inline float large_cos(float x) { return cos(x); }

// sin(x + shift pi), for a shift of 0 or 1/2. Pi comes in three parts, so the rest keeps its digits
// near a zero. A sum with 1.5 * 2^23 is rounded to a whole number, whose parity is its last bit.
__device__ inline float shifted_sin(float x, float shift) {
  const float rounded = fmaf(x, 0.318309886f, shift) + 0x1.8p23f;
  const float turns = rounded - 0x1.8p23f - shift;
  float rest = fmaf(turns, -3.14159274f, x);
  rest = fmaf(turns, 8.74227766e-08f, rest);
  rest = fmaf(turns, 3.43024902e-15f, rest);
  // The fit is minimax to within 2e-6, and just passes one at the crest.
  const float s = rest * rest;
  const float ratio = 1 + s * (-0.166657479f + s * (0.00831268461f - s * 0.000184878f));
  const float sine = copysign(minimum(fabs(rest) * ratio, 1.0f), rest);
  return __uint_as_float(__float_as_uint(sine) ^ __float_as_uint(rounded) << 31);
}

__device__ inline float quick_sin(float x) {
  const float sine = copysign(1.0f, x) * shifted_sin(fabs(x), 0);
  return fabs(x) < LARGE_ANGLE ? sine : large_sin(x);
}

__device__ inline float quick_cos(float x) {
  const float cosine = shifted_sin(x, 0.5f);
  return fabs(x) < LARGE_ANGLE ? cosine : large_cos(x);
}
