// The slow parts of `ampere.cuh`'s models. Fragments follow the PTX manual's tables for
// mma.m16n8k16 and mma.m16n8k8, which name a lane by its group of four and its place in that group.
#include <string.h>

#include "groups.h"

void model_deliver(void* piece, const unsigned char* bytes) {
  std::array<unsigned char, 16> kept;
  memcpy(kept.data(), bytes, 16);
  groups_of(simulator::LOADS).open.push_back([=] { memcpy(piece, kept.data(), 16); });
}

namespace {

struct MmaLane {
  float* d;
  const unsigned *a, *b;
};

struct MmaOperands {
  float a[16][16] = {}, b[16][8] = {};

  void take_halves(const MmaLane& lane, int group, int place, bool bfloat) {
    const auto half = [=](const unsigned* words, int i) {
      return widened(words[i / 2] >> i % 2 * 16, bfloat);
    };
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][place * 2 + (i & 1) + (i < 4 ? 0 : 8)] = half(lane.a, i);
    }
    for (int i = 0; i < 4; ++i) b[place * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = half(lane.b, i);
  }

  void take_tf32(const MmaLane& lane, int group, int place) {
    const auto cut = [](unsigned word) { return __builtin_bit_cast(float, word & ~0x1fffu); };
    a[group][place] = cut(lane.a[0]);
    a[group + 8][place] = cut(lane.a[1]);
    a[group][place + 4] = cut(lane.a[2]);
    a[group + 8][place + 4] = cut(lane.a[3]);
    b[place][group] = cut(lane.b[0]);
    b[place + 4][group] = cut(lane.b[1]);
  }
};

}  // namespace

// The first lane does the whole warp's work.
void model_mma(float* d, const unsigned* a, const unsigned* b, bool bfloat, bool tf32) {
  const MmaLane own{d, a, b};
  simulator::publish(&own);
  simulator::sync_group(32);
  if (threadIdx.x % 32 == 0) {
    const auto lane = [](int n) { return *(const MmaLane*)simulator::peek(threadIdx.x + n); };
    MmaOperands operands;
    for (int n = 0; n < 32; ++n) {
      if (tf32) operands.take_tf32(lane(n), n >> 2, n % 4);
      else operands.take_halves(lane(n), n >> 2, n % 4, bfloat);
    }
    for (int n = 0; n < 32; ++n) {
      for (int i = 0; i < 4; ++i) {
        const int row = (n >> 2) + (i < 2 ? 0 : 8), column = n % 4 * 2 + (i & 1);
        float sum = lane(n).d[i];
        for (int k = 0; k < (tf32 ? 8 : 16); ++k) sum += operands.a[row][k] * operands.b[k][column];
        lane(n).d[i] = sum;
      }
    }
  }
  simulator::sync_group(32);
}
