// Moving neighbouring elements between memory and registers, up to 16 bytes an instruction.
#pragma once
#include <scalars.cuh>

template <class T, bool Packed> struct WordOf { using type = T; };
template <class T> struct WordOf<T, true> { using type = uint32; };

// Narrow elements stay packed in 32-bit words until they are used. Nothing then waits for a load
// where it is issued, so that a thread's loads are all in flight together.
template <class T, int Width>
struct alignas(sizeof(T) * Width < 16 ? sizeof(T) * Width : 16) Vector {
  using Word = typename WordOf<T, sizeof(T) < 4 && sizeof(T) * Width >= 4>::type;
  static constexpr int size = sizeof(T) * Width / sizeof(Word);
  Word words[size];
  __device__ T& operator[](int i) { return reinterpret_cast<T*>(words)[i]; }
};

template <int Width, class Register, class T>
__device__ inline void load(Register* registers, const T* memory, int count = Width,
                            int skipped = 0) {
  using V = Vector<T, Width>;
  V vector{};
  if (count >= Width && skipped <= 0) {
    vector = *reinterpret_cast<const V*>(memory);
  } else {
#pragma unroll
    for (int i = 0; i < Width; ++i)
      if (i >= skipped && i < count) vector[i] = memory[i];
  }
  if constexpr (same_type<Register, T>) {
#pragma unroll
    for (int i = 0; i < V::size; ++i)
      reinterpret_cast<typename V::Word*>(registers)[i] = vector.words[i];
  } else {
#pragma unroll
    for (int i = 0; i < Width; ++i) registers[i] = Register(vector[i]);
  }
}

template <int Width, class T, class Register>
__device__ inline void store(T* memory, const Register* registers, int count = Width,
                             int skipped = 0) {
  using V = Vector<T, Width>;
  V vector;
  if constexpr (!same_type<Register, T> && Width > 1) {
#pragma unroll
    for (int i = 0; i < V::size; ++i)
      vector.words[i] = T::pack(registers[2 * i], registers[2 * i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < Width; ++i) vector[i] = T(registers[i]);
  }
  if (count >= Width && skipped <= 0) {
    *reinterpret_cast<V*>(memory) = vector;
  } else {
#pragma unroll
    for (int i = 0; i < Width; ++i)
      if (i >= skipped && i < count) memory[i] = vector[i];
  }
}
