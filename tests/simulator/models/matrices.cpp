// The slow part of `matrices.cuh`'s models.
#include "../simulator.h"

void model_matrices(unsigned* registers, void* line, bool transposed, bool stores) {
  if (reinterpret_cast<long>(line) % 16) simulator::fail("a matrix's line is misaligned");
  const int lane = threadIdx.x % 32, first = threadIdx.x - lane;
  simulator::publish(line);
  simulator::sync_group(32);
  for (int i = 0; i < 8; ++i) {
    const int row = lane / 4, column = lane % 4 * 2 + i % 2;
    const void* found = simulator::peek(first + i / 2 * 8 + (transposed ? column : row));
    auto* memory = (unsigned short*)found + (transposed ? row : column);
    auto* own = reinterpret_cast<unsigned short*>(registers) + i;
    *(stores ? memory : own) = *(stores ? own : memory);
  }
  simulator::sync_group(32);
}
