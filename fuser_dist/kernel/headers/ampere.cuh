// What every GPU has from sm_80 on: cp.async, and mma.sync.
#pragma once
#include <scalars.cuh>

// The compiler takes each of these for a new value, and so hoists nothing that is made from it.
__device__ inline int fresh_thread() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread >= 0);
  return thread;
}

// 16 aligned bytes, of which those past `bytes` become zero and are not read. They bypass L1,
// and L2 fetches their whole line at once.
__device__ inline void copy_async(void* piece, const void* memory, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(shared_address(piece)), "l"(__cvta_generic_to_global(memory)), "r"(bytes)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Left to itself, the compiler stores the four words one by one.
__device__ inline void store_piece(void* memory, const void* piece) {
  const uint4 words = *static_cast<const uint4*>(piece);
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(memory)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

// Volatile, since a whole warp must take part: it may not sink into a branch that uses its sums.
#define MMA_SYNC(shape, type)                                                                   \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                  \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <class T>
__device__ inline void mma_sync(float* d, const uint32* a, const uint32* b) {
  if constexpr (same_type<T, bfloat16>) MMA_SYNC("m16n8k16", "bf16");
  else if constexpr (same_type<T, float16>) MMA_SYNC("m16n8k16", "f16");
  else MMA_SYNC("m16n8k8", "tf32");
}

// The tensor cores would cut the spare bits off, which biases every product towards zero.
// Volatile, or the compiler rounds resident weights ahead of the loop over tiles, and spills them.
__device__ inline uint32 round_to_tf32(float value) {
  uint32 word;
  asm volatile("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
  return word;
}
