// Models of Hopper's instructions. Each asynchronous one happens at the worst legal moment: a load
// at once, and a store or a wgmma only when it is waited for.
#pragma once
#include <scalars.cuh>

struct TensorMap {
  char* address;
  int64 itemsize, rank, extents[5], strides[5], line_bytes, lines;
};

void model_copy(const TensorMap& map, void* box, const int* at, bool stores);
void model_wgmma(float* d, int columns, bool bfloat, const uint32* registers, int a, int b,
                 bool transpose_a, bool transpose_b, bool accumulate, int line_bytes);

inline bool elect_one() { return threadIdx.x % 32 == 0; }
template <int Count, bool More> void set_registers() {}

struct Mbarrier {
  uint8 valid, phase, arrivals, pending;
  int bytes;
  static Mbarrier& at(uint64* memory) {
    auto& barrier = *reinterpret_cast<Mbarrier*>(memory);
    if (barrier.valid != 1) simulator::fail("an mbarrier is not valid");
    return barrier;
  }
  void update(int arrived, int expected) {
    if (arrived > pending) simulator::fail("an mbarrier got too many arrivals");
    pending -= arrived, bytes += expected;
    if (!pending && !bytes) phase ^= 1, pending = arrivals;
  }
};

template <int Arrivals>
void mbarrier_init(uint64* memory) {
  *reinterpret_cast<Mbarrier*>(memory) = {1, 0, Arrivals, Arrivals, 0};
}
inline void mbarrier_invalidate(uint64* memory) { Mbarrier::at(memory).valid = 0; }
inline void mbarrier_arrive(uint64* memory) { Mbarrier::at(memory).update(1, 0); }
template <int Bytes>
void mbarrier_arrive_expecting(uint64* memory) { Mbarrier::at(memory).update(1, Bytes); }
inline void mbarrier_wait(uint64* memory, int parity) {
  const Mbarrier* barrier = &Mbarrier::at(memory);
  if (barrier->phase == parity) simulator::wait_until([=] { return barrier->phase != parity; });
}

inline void fence_async_proxy() {}

template <class... Coordinates>
void tma_load(void* box, const TensorMap& map, uint64* barrier, Coordinates... coordinates) {
  const int at[5] = {coordinates...};
  model_copy(map, box, at, false);
  Mbarrier::at(barrier).update(0, -map.line_bytes * map.lines);
}

template <class... Coordinates>
void tma_store(const TensorMap& map, const void* box, Coordinates... coordinates) {
  const int at[5] = {coordinates...};
  model_copy(map, const_cast<void*>(box), at, true);
}

inline void tma_commit() { simulator::commit(simulator::STORES); }
template <int Pending> void tma_wait() { simulator::complete(simulator::STORES, Pending); }

inline int matrix_descriptor(int offset) { return offset; }
inline void wgmma_fence() {}
inline void wgmma_commit() { simulator::commit(simulator::PRODUCTS); }
template <int Pending> void wgmma_wait() { simulator::complete(simulator::PRODUCTS, Pending); }
template <int Count, class T> void pin_registers(T*) {}

template <class T, int Columns, bool TransposeA, bool TransposeB, int LineBytes>
void wgmma(float* d, const uint32* a, int b, bool accumulate) {
  model_wgmma(d, Columns, same_type<T, bfloat16>, a, 0, b, false, TransposeB, accumulate,
              LineBytes);
}

template <class T, int Columns, bool TransposeA, bool TransposeB, int LineBytes>
void wgmma(float* d, int a, int b, bool accumulate) {
  model_wgmma(d, Columns, same_type<T, bfloat16>, nullptr, a, b, TransposeA, TransposeB, accumulate,
              LineBytes);
}

template <class T, bool TransposeA, bool TransposeB, int Apart, class Left>
void wide_wgmma(float* d, float* e, Left a, int b, bool accumulate) {
  wgmma<T, 64, TransposeA, TransposeB, 128>(d, a, b, accumulate);
  wgmma<T, 64, TransposeA, TransposeB, 128>(e, a, b + (TransposeB ? Apart : 1) * 512, accumulate);
}
