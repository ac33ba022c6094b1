// The slow parts of `hopper.cuh`'s models, which are built once and optimised.
#include <string.h>

#include "groups.h"

struct TensorMap {
  char* address;
  long itemsize, rank, extents[5], strides[5], line_bytes, lines;
};

namespace {

// Bits 7 and up of an address swap the 16-byte pieces of a line of 32, 64 or 128 bytes.
unsigned char* swizzled(long offset, long line_bytes) {
  return shared_memory + (offset ^ (offset >> 3 & (line_bytes - 16)));
}

// An operand's term `k` for the row or column `i` of the product.
float term(int descriptor, bool transposed, int i, int k, bool bfloat, int line_bytes) {
  const int width = line_bytes / 2;
  const long within = transposed ? i / width * 8192 + k * line_bytes + i % width * 2
                                 : i * line_bytes + k * 2;
  const auto* place = swizzled(descriptor * 16L + within, line_bytes);
  return widened(*reinterpret_cast<const unsigned short*>(place), bfloat);
}

}  // namespace

void model_copy(const TensorMap& map, void* box, const int* coordinates, bool stores) {
  const long first = static_cast<unsigned char*>(box) - shared_memory;
  const long line = map.line_bytes, swizzle = map.lines > 1 ? line : 16;
  if (first % (8 * swizzle)) simulator::fail("a box is misaligned");
  std::array<int, 5> at;
  memcpy(at.data(), coordinates, sizeof at);
  const auto copy = [=] {
    for (long offset = 0; offset < line * map.lines; offset += map.itemsize) {
      char* memory = map.address;
      bool inside = true;
      for (int dim = 0; dim < map.rank; ++dim) {
        const long index = at[dim] + (dim == 0 ? offset % line / map.itemsize : dim == 1 ? offset / line : 0);
        inside &= 0 <= index && index < map.extents[dim];
        memory += index * map.strides[dim];
      }
      if (inside && stores) memcpy(memory, swizzled(first + offset, swizzle), map.itemsize);
      if (inside && !stores) memcpy(swizzled(first + offset, swizzle), memory, map.itemsize);
      if (!inside && !stores) memset(swizzled(first + offset, swizzle), 0, map.itemsize);
    }
  };
  stores ? groups_of(simulator::STORES).open.push_back(copy) : copy();
}

void model_wgmma(float* d, int columns, bool bfloat, const unsigned* registers, int a, int b,
                 bool transpose_a, bool transpose_b, bool accumulate, int line_bytes) {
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
      rows[i] = term(a, transpose_a, row + i / 16 * 8, i % 16, bfloat, line_bytes);
    for (int i = 0; i < columns / 2; ++i) {
      const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      float sum = accumulate ? d[i] : 0;
      for (int k = 0; k < 16; ++k)
        sum += rows[i / 2 % 2 * 16 + k] * term(b, transpose_b, column, k, bfloat, line_bytes);
      d[i] = sum;
    }
  });
}
