// Hopper's asynchronous instructions. Only sm_90a has them all.
#pragma once
#include <scalars.cuh>

struct alignas(64) TensorMap {
  uint64 opaque[16];
};

// A block's shared memory starts after the 1 KB that the system keeps. The compiler will not assume
// so, and would spend a register on each descriptor that can be an immediate.
constexpr uint32 shared_start = 1024;

// ---- Warps and warpgroups

__device__ inline bool elect_one() {
  uint32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int Count, bool More>
__device__ inline void set_registers() {
  if constexpr (More) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

// ---- mbarriers

template <int Arrivals>
__device__ inline void mbarrier_init(uint64* barrier) {
  if (shared_address(shared_memory) != shared_start) __trap();
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "n"(Arrivals) : "memory");
}

__device__ inline void mbarrier_invalidate(uint64* barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

__device__ inline void mbarrier_arrive(uint64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

template <int Bytes>
__device__ inline void mbarrier_arrive_expecting(uint64* barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                   shared_address(barrier)), "n"(Bytes) : "memory");
}

__device__ inline void mbarrier_wait(uint64* barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; again:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// ---- The tensor memory accelerator

__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// `at` is the text of the coordinates, which are operands 3 and on.
#define TMA_COPIES(rank, at, parameters, ...)                                                   \
  __device__ inline void tma_load(void* box, const TensorMap& map, uint64* barrier,             \
                                  TMA_LIST parameters) {                                        \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global"                       \
                 ".mbarrier::complete_tx::bytes [%0], [%1, {" at "}], [%2];"                    \
                 ::"r"(shared_address(box)), "l"(&map), "r"(shared_address(barrier)),           \
                 __VA_ARGS__ : "memory");                                                       \
  }                                                                                             \
  __device__ inline void tma_store(const TensorMap& map, const void* box, TMA_LIST parameters) { \
    asm volatile("cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group"                \
                 " [%1, {" at "}], [%0];"                                                       \
                 ::"r"(shared_address(box)), "l"(&map), "n"(0), __VA_ARGS__ : "memory");        \
  }
#define TMA_LIST(...) __VA_ARGS__
TMA_COPIES(2, "%3, %4", (int a, int b), "r"(a), "r"(b))
TMA_COPIES(3, "%3, %4, %5", (int a, int b, int c), "r"(a), "r"(b), "r"(c))
TMA_COPIES(4, "%3, %4, %5, %6", (int a, int b, int c, int d), "r"(a), "r"(b), "r"(c), "r"(d))
TMA_COPIES(5, "%3, %4, %5, %6, %7", (int a, int b, int c, int d, int e), "r"(a), "r"(b), "r"(c),
           "r"(d), "r"(e))

__device__ inline void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int Pending>
__device__ inline void tma_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// ---- wgmma

// The low word of a matrix descriptor: the address in units of 16 bytes, to which offsets may be
// added, and 8192 bytes between groups of 64 columns of a transposed operand. The high word has
// the distance between groups of 8 lines, and the swizzle for lines of that length.
constexpr int one_box_apart = 8192 >> 4 << 16;
__device__ inline int matrix_descriptor(int offset) {
  return shared_start / 16 + offset + one_box_apart;
}
template <int LineBytes>
constexpr uint64 swizzle_mode = LineBytes == 128 ? 1 : LineBytes == 64 ? 2 : 3;
#define DESCRIPTOR(low) "l"(swizzle_mode<LineBytes> << 62 | uint64(8 * LineBytes >> 4) << 32 | uint32(low))

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. It cannot move uses of these past this.
template <int Count, class T>
__device__ inline void pin_registers(T* registers) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if constexpr (same_type<T, float>) asm volatile("" : "+f"(registers[i])::"memory");
    else asm volatile("" : "+r"(registers[i])::"memory");
  }
}

#define FOUR(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define EIGHT(d, i) FOUR(d, i), FOUR(d, i + 4)
#define SUMS_8 EIGHT(d, 0)
#define SUMS_16 SUMS_8, EIGHT(d, 8)
#define SUMS_24 SUMS_16, EIGHT(d, 16)
#define SUMS_32 SUMS_24, EIGHT(d, 24)
#define SUMS_64 SUMS_32, EIGHT(e, 0), EIGHT(e, 8), EIGHT(e, 16), EIGHT(e, 24)
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_24 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FIRST_32 FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_64                                                                                \
  FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_OF(type, shape, flag, text, sums, ...)                                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0;\n"                                  \
               "wgmma.mma_async.sync.aligned." shape ".f32." type "." type " " text "; }"       \
               : sums : "r"(int(accumulate)), __VA_ARGS__)
#define WGMMA(shape, flag, text, count, ...)                                                    \
  if constexpr (same_type<T, bfloat16>) WGMMA_OF("bf16", shape, flag, text, SUMS_##count, __VA_ARGS__); \
  else WGMMA_OF("f16", shape, flag, text, SUMS_##count, __VA_ARGS__)

#define FROM_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), DESCRIPTOR(b), "n"(int(TransposeB))
#define FROM_SHARED DESCRIPTOR(a), DESCRIPTOR(b), "n"(int(TransposeA)), "n"(int(TransposeB))

template <class T, int Columns, bool TransposeA, bool TransposeB, int LineBytes>
__device__ inline void wgmma(float* d, const uint32* a, int b, bool accumulate) {
  static_assert(Columns % 16 == 0 && Columns <= 64 && !TransposeA);
  if constexpr (Columns == 16) {
    WGMMA("m64n16k16", "%8", "{" FIRST_8 "}, {%9, %10, %11, %12}, %13, p, 1, 1, %14", 8,
          FROM_REGISTERS);
  } else if constexpr (Columns == 32) {
    WGMMA("m64n32k16", "%16", "{" FIRST_16 "}, {%17, %18, %19, %20}, %21, p, 1, 1, %22", 16,
          FROM_REGISTERS);
  } else if constexpr (Columns == 48) {
    WGMMA("m64n48k16", "%24", "{" FIRST_24 "}, {%25, %26, %27, %28}, %29, p, 1, 1, %30", 24,
          FROM_REGISTERS);
  } else {
    WGMMA("m64n64k16", "%32", "{" FIRST_32 "}, {%33, %34, %35, %36}, %37, p, 1, 1, %38", 32,
          FROM_REGISTERS);
  }
}

template <class T, int Columns, bool TransposeA, bool TransposeB, int LineBytes>
__device__ inline void wgmma(float* d, int a, int b, bool accumulate) {
  static_assert(Columns == 32 || Columns == 64);
  if constexpr (Columns == 32) {
    WGMMA("m64n32k16", "%16", "{" FIRST_16 "}, %17, %18, p, 1, 1, %19, %20", 16, FROM_SHARED);
  } else {
    WGMMA("m64n64k16", "%32", "{" FIRST_32 "}, %33, %34, p, 1, 1, %35, %36", 32, FROM_SHARED);
  }
}

// `d` has the sums of the first 64 columns, and `e` those of the others.
template <class T, bool TransposeA, bool TransposeB, int Apart, class Left>
__device__ inline void wide_wgmma(float* d, float* e, Left a, int b, bool accumulate) {
  constexpr int LineBytes = 128;
  b += (Apart - 1) * one_box_apart;
  if constexpr (same_type<Left, int>) {
    WGMMA("m64n128k16", "%64", "{" FIRST_64 "}, %65, %66, p, 1, 1, %67, %68", 64, FROM_SHARED);
  } else {
    WGMMA("m64n128k16", "%64", "{" FIRST_64 "}, {%65, %66, %67, %68}, %69, p, 1, 1, %70", 64,
          FROM_REGISTERS);
  }
}
