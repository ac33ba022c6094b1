// Models of cp.async and mma.sync. A copy takes as long as it legally can: it spoils its bytes at
// once, and delivers them only when its own thread waits for its group.
#pragma once
#include <scalars.cuh>

void model_deliver(void* piece, const unsigned char* bytes);
void model_mma(float* d, const uint32* a, const uint32* b, bool bfloat, bool tf32);

inline int fresh_thread() { return threadIdx.x; }

inline void copy_async(void* piece, const void* memory, int bytes) {
  if ((uint64(piece) | uint64(memory)) % 16) simulator::fail("a cp.async is misaligned");
  if (bytes < 0 || bytes > 16) simulator::fail("a cp.async reads more than it writes");
  unsigned char read[16] = {};
  __builtin_memcpy(read, memory, bytes);
  __builtin_memset(piece, 0xff, 16);
  model_deliver(piece, read);
}

inline void commit_copies() { simulator::commit(simulator::LOADS); }
template <int Pending> void wait_for_copies() { simulator::complete(simulator::LOADS, Pending); }

inline void store_piece(void* memory, const void* piece) {
  if ((uint64(piece) | uint64(memory)) % 16) simulator::fail("a store of 16 bytes is misaligned");
  __builtin_memcpy(memory, piece, 16);
}

template <class T>
void mma_sync(float* d, const uint32* a, const uint32* b) {
  model_mma(d, a, b, same_type<T, bfloat16>, same_type<T, float>);
}

// To the nearest of 10 bits of mantissa, and a tie away from zero.
inline uint32 round_to_tf32(float value) {
  return value != value ? 0x7fffffff : (__float_as_uint(value) + 0x1000) & ~0x1fffu;
}
