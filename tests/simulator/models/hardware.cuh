#pragma once

extern unsigned char* shared_memory;

// It reads, so that an address out of bounds is found.
inline void prefetch(const void* memory) { *static_cast<const volatile char*>(memory); }

inline unsigned pack_bfloat16(float low, float high) {
  const auto rounded = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(high) << 16 | rounded(low);
}

inline unsigned pack_float16(float low, float high) {
  const auto rounded = [](float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); };
  return unsigned(rounded(high)) << 16 | rounded(low);
}

inline unsigned add_after_stores(unsigned* counter, unsigned count) {
  return atomicAdd(counter, count);
}

inline unsigned increment_in_order(unsigned* counter, unsigned last) {
  return atomicInc(counter, last);
}

inline void wait_for_flip(const volatile unsigned* counter, unsigned before) {
  simulator::wait_until([=] { return int(*counter ^ before) < 0; });
}

inline void atomic_add_four(float* memory, const float* values) {
  if (reinterpret_cast<unsigned long>(memory) % 16) simulator::fail("a misaligned atomic");
  for (int i = 0; i < 4; ++i) memory[i] += values[i];
}

inline void atomic_add_two(float* memory, const float* values) {
  if (reinterpret_cast<unsigned long>(memory) % 8) simulator::fail("a misaligned atomic");
  for (int i = 0; i < 2; ++i) memory[i] += values[i];
}

inline void fail_out_of_range() { simulator::fail("index out of range"); }

inline float widen_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline unsigned add_bfloat16_pairs(unsigned a, unsigned b) {
  const auto sum = [](unsigned x, unsigned y) { return __uint_as_float(x) + __uint_as_float(y); };
  return pack_bfloat16(sum(a << 16, b << 16), sum(a & 0xffff0000, b & 0xffff0000));
}

inline unsigned add_float16_pairs(unsigned a, unsigned b) {
  const auto sum = [](unsigned x, unsigned y) { return widen_float16(x) + widen_float16(y); };
  return pack_float16(sum(a, b), sum(a >> 16, b >> 16));
}

template <int Threads> void sync_threads(int barrier) { simulator::barrier(barrier, Threads); }

inline float approximate_exp2(float x) { return exp2(x); }
inline float flushed(float x) { return fabs(x) < 0x1p-126f ? 0 * x : x; }
// But for powers of two it errs, so that no test can count on its last bit.
inline float approximate_reciprocal(float x) {
  return flushed(1.0 / flushed(x) * (__float_as_uint(x) << 9 ? 1 - 0x1p-23 : 1));
}
inline float approximate_log2(float x) { return log2(x); }
