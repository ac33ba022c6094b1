// The slow parts of `hopper.cuh`'s models, which are built once and optimised.
#include <string.h>

#include "groups.h"

struct TensorMap {
  char* address;
  long itemsize, rank, extents[5], strides[5];
};

namespace {

// Within each 1024 bytes, the 16-byte piece p of line l lies at p ^ l.
unsigned char* swizzled(long offset) { return shared_memory + (offset ^ (offset >> 3 & 0x70)); }

// An operand's term `k` for the row or column `i` of the product.
float term(int descriptor, bool transposed, int i, int k, bool bfloat) {
  const long within = transposed ? i / 64 * 8192 + k * 128 + i % 64 * 2 : i * 128 + k * 2;
  return widened(*reinterpret_cast<unsigned short*>(swizzled(descriptor * 16L + within)), bfloat);
}

}  // namespace

void model_copy(const TensorMap& map, void* box, const int* coordinates, bool stores) {
  const long first = static_cast<unsigned char*>(box) - shared_memory;
  if (first % 1024) simulator::fail("a box is misaligned");
  std::array<int, 5> at;
  memcpy(at.data(), coordinates, sizeof at);
  const auto copy = [=] {
    for (long offset = 0; offset < 8192; offset += map.itemsize) {
      char* memory = map.address;
      bool inside = true;
      for (int dim = 0; dim < map.rank; ++dim) {
        const long index = at[dim] + (dim == 0 ? offset % 128 / map.itemsize : dim == 1 ? offset / 128 : 0);
        inside &= 0 <= index && index < map.extents[dim];
        memory += index * map.strides[dim];
      }
      if (inside && stores) memcpy(memory, swizzled(first + offset), map.itemsize);
      if (inside && !stores) memcpy(swizzled(first + offset), memory, map.itemsize);
      if (!inside && !stores) memset(swizzled(first + offset), 0, map.itemsize);
    }
  };
  stores ? groups_of(simulator::STORES).open.push_back(copy) : copy();
}

void model_wgmma(float* d, int columns, bool bfloat, const unsigned* registers, int a, int b,
                 bool transpose_a, bool transpose_b, bool accumulate) {
  const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane / 4;
  std::array<const unsigned short*, 4> quad{};
  if (registers) {
    simulator::publish(registers);
    simulator::sync_group(32);
    for (int i = 0; i < 4; ++i) quad[i] = (const unsigned short*)simulator::peek(threadIdx.x / 4 * 4 + i);
  }
  std::array<float, 32> rows;
  for (int i = 0; i < 32 && registers; ++i) {
    const int half = i / 16, k = i % 16;
    rows[i] = widened(quad[k % 8 / 2][k / 8 * 4 + half * 2 + k % 2], bfloat);
  }
  if (registers) simulator::sync_group(32);
  groups_of(simulator::PRODUCTS).open.push_back([=]() mutable {
    for (int i = 0; i < 32 && !registers; ++i)
      rows[i] = term(a, transpose_a, row + i / 16 * 8, i % 16, bfloat);
    for (int i = 0; i < columns / 2; ++i) {
      const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      float sum = accumulate ? d[i] : 0;
      for (int k = 0; k < 16; ++k) sum += rows[i / 2 % 2 * 16 + k] * term(b, transpose_b, column, k, bfloat);
      d[i] = sum;
    }
  });
}
