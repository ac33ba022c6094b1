// How blocks share results through global memory. One thread speaks for its block, between two of
// the block's barriers, so its atomics order the other threads' accesses too.
#pragma once
#include <scalars.cuh>

// Whether this is the last of `blocks` to arrive. The counter then wraps to zero.
__device__ inline bool arrives_last(uint32* counter, int blocks) {
  return increment_in_order(counter, blocks - 1) == blocks - 1;
}

// Waits for all `blocks`, of which this is the `number`th. What they add makes 2^31, so the last to
// arrive flips the counter's top bit, and nobody has to reset it.
__device__ inline void meet_blocks(uint32* counter, int blocks, int number) {
  const uint32 before = add_after_stores(counter, number ? 1 : 0x80000000u - (blocks - 1));
  wait_for_flip(counter, before);
}

// The multiprocessor's own cache may hold the line from before another block wrote to it.
template <class T>
__device__ inline T load_coherent(const T* memory) { return *static_cast<const volatile T*>(memory); }

template <int Width, class T>
__device__ inline void atomic_sum(T* memory, const T* values) {
  constexpr int step = same_type<T, float> && Width >= 4 ? 4 : 1;
#pragma unroll
  for (int i = 0; i < Width; i += step) {
    if constexpr (step == 4) atomic_add_four(memory + i, values + i);
    else if constexpr (same_type<T, int64>) atomicAdd((uint64*)(memory + i), uint64(values[i]));
    else atomicAdd(memory + i, values[i]);
  }
}

template <bool IsMax, class T>
__device__ inline void atomic_extreme(T* memory, T value) {
  if constexpr (same_type<T, float>) {
    // As integers, floats with no sign are in order, and those with one in reverse. A NaN gets the
    // sign with which it wins.
    const uint32 bits = value == value ? __float_as_uint(value) : IsMax ? 0x7fffffff : 0xffffffff;
    if (int(bits) >= 0) atomic_extreme<IsMax>((int*)memory, int(bits));
    else atomic_extreme<!IsMax>((uint32*)memory, bits);
  } else if constexpr (IsMax) {
    atomicMax(memory, value);
  } else {
    atomicMin(memory, value);
  }
}

template <int Width, class T>
__device__ inline void atomic_max(T* memory, const T* values) {
#pragma unroll
  for (int i = 0; i < Width; ++i) atomic_extreme<true>(memory + i, values[i]);
}

template <int Width, class T>
__device__ inline void atomic_min(T* memory, const T* values) {
#pragma unroll
  for (int i = 0; i < Width; ++i) atomic_extreme<false>(memory + i, values[i]);
}
