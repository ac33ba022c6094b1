// Matrices of 8 x 8 half elements, between shared memory and a warp's registers. stmatrix needs sm_90.
#pragma once
#include <scalars.cuh>

#define MATRICES(name, suffix)                                                                  \
  __device__ inline void ldmatrix_##name(uint32* r, const void* line) {                         \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                               \
                 : "r"(shared_address(line)) : "memory");                                       \
  }                                                                                             \
  __device__ inline void stmatrix_##name(void* line, const uint32* r) {                         \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 [%4], {%0, %1, %2, %3};"   \
                 ::"r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(shared_address(line))        \
                 : "memory");                                                                   \
  }
MATRICES(plain, "")
MATRICES(transposed, ".trans")

__device__ inline uint32 transpose_matrix(uint32 pair) {
  uint32 turned;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(turned) : "r"(pair));
  return turned;
}
