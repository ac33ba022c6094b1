// The slow parts of `ampere.cuh`'s models. Fragments follow the PTX manual's tables for mma.m16n8k16,
// which name a lane by its group of four and its place in that group.
#include <string.h>

#include "groups.h"

void model_deliver(void* piece, const unsigned char* bytes) {
  std::array<unsigned char, 16> kept;
  memcpy(kept.data(), bytes, 16);
  groups_of(simulator::LOADS).open.push_back([=] { memcpy(piece, kept.data(), 16); });
}

void model_mma(float* d, const unsigned* a, const unsigned* b, bool bfloat) {
  struct Lane {
    float* d;
    const void *a, *b;
  } const own{d, a, b};
  simulator::publish(&own);
  simulator::sync_group(32);
  if (threadIdx.x % 32 == 0) {
    const auto lane = [](int n) { return *static_cast<const Lane*>(simulator::peek(threadIdx.x + n)); };
    float left[16][16], right[16][8];
    for (int n = 0; n < 32; ++n) {
      const int group = n >> 2, place = n % 4;
      for (int i = 0; i < 8; ++i) {
        const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
        const int column = place * 2 + (i & 1) + (i < 4 ? 0 : 8);
        left[row][column] = widened(static_cast<const unsigned short*>(lane(n).a)[i], bfloat);
      }
      for (int i = 0; i < 4; ++i) {
        const int row = place * 2 + (i & 1) + (i < 2 ? 0 : 8);
        right[row][group] = widened(static_cast<const unsigned short*>(lane(n).b)[i], bfloat);
      }
    }
    for (int n = 0; n < 32; ++n) {
      for (int i = 0; i < 4; ++i) {
        const int row = (n >> 2) + (i < 2 ? 0 : 8), column = n % 4 * 2 + (i & 1);
        float sum = lane(n).d[i];
        for (int k = 0; k < 16; ++k) sum += left[row][k] * right[k][column];
        lane(n).d[i] = sum;
      }
    }
  }
  simulator::sync_group(32);
}
