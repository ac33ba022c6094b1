// Models of ldmatrix, stmatrix and movmatrix.
#pragma once
#include <scalars.cuh>

void model_matrices(uint32* registers, void* line, bool transposed, bool stores);

#define MATRICES(name, transposed)                                      \
  inline void ldmatrix_##name(uint32* r, const void* line) {            \
    model_matrices(r, const_cast<void*>(line), transposed, false);      \
  }                                                                     \
  inline void stmatrix_##name(void* line, const uint32* r) {            \
    model_matrices(const_cast<uint32*>(r), line, transposed, true);     \
  }
MATRICES(plain, false)
MATRICES(transposed, true)

// Each four lanes hold a row, two columns a lane.
inline uint32 transpose_matrix(uint32 pair) {
  const int row = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  const auto turned = [=](int column) {
    return __shfl_sync(0xffffffff, pair, column * 4 + row / 2) >> row % 2 * 16 & 0xffff;
  };
  const uint32 low = turned(first);
  return low | turned(first + 1) << 16;
}
