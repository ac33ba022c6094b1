// A thread's share of 16 rows by 16 columns: eight floats, as `FRAGMENT` in tiles/layout.py has them.
#pragma once
#include <matrices.cuh>

template <class T>
__device__ inline void pack_fragment(uint32* pairs, const float* fragment) {
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = T::pack(fragment[2 * i], fragment[2 * i + 1]);
}

template <bool Transposed>
__device__ inline void load_matrices(uint32* pairs, const void* line) {
  if constexpr (Transposed) ldmatrix_transposed(pairs, line);
  else ldmatrix_plain(pairs, line);
}

template <bool Transposed>
__device__ inline void store_matrix(void* word, uint32 pair) {
  *static_cast<uint32*>(word) = Transposed ? transpose_matrix(pair) : pair;
}

template <class T>
__device__ inline void add_fragment(uint32* pairs, const uint32* more) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (same_type<T, bfloat16>) pairs[i] = add_bfloat16_pairs(pairs[i], more[i]);
    else pairs[i] = add_float16_pairs(pairs[i], more[i]);
  }
}

template <class T>
__device__ inline void unpack_fragment(float* fragment, const uint32* pairs) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (same_type<T, bfloat16>) {
      fragment[2 * i] = __uint_as_float(pairs[i] << 16);
      fragment[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000);
    } else {
      fragment[2 * i] = widen_float16(pairs[i]);
      fragment[2 * i + 1] = widen_float16(pairs[i] >> 16);
    }
  }
}

template <class T, bool Transposed>
__device__ inline void load_fragment(float* fragment, const void* line) {
  uint32 pairs[4];
  load_matrices<Transposed>(pairs, line);
  unpack_fragment<T>(fragment, pairs);
}

template <class T, bool Transposed>
__device__ inline void store_fragment(void* line, const float* fragment) {
  uint32 pairs[4];
  pack_fragment<T>(pairs, fragment);
  if constexpr (Transposed) stmatrix_transposed(line, pairs);
  else stmatrix_plain(line, pairs);
}

// Lanes trade halves of what they hold, so that three shuffles do the work of eight. What is left
// lies as `COLUMN_SUMS` has it.
__device__ inline float sum_fragment_rows(const float* fragment, bool has_upper, bool has_lower) {
  const auto column = [=](int i) {
    const float upper = has_upper ? fragment[i] : 0;
    return has_lower ? upper + fragment[i + 2] : upper;
  };
  const auto trade = [](float low, float high, int bit) {
    const bool is_high = threadIdx.x & bit;
    return (is_high ? high : low) + shuffle_xor(is_high ? low : high, bit);
  };
  const float even = trade(column(0), column(4), 16), odd = trade(column(1), column(5), 16);
  return trade(even, odd, 8);
}
