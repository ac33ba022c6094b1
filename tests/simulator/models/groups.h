// Asynchronous work, which a thread gathers in groups and which is done only when it is waited for.
#pragma once
#include <array>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "../simulator.h"

struct Groups {
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> committed;
};

// The running thread's.
inline Groups& groups_of(simulator::Queue queue) {
  static std::map<unsigned char*, std::array<std::array<Groups, simulator::QUEUES>, 1024>> all;
  return all[shared_memory][threadIdx.x][queue];
}

void simulator::commit(Queue queue) {
  Groups& groups = groups_of(queue);
  groups.committed.push_back(std::move(groups.open));
  groups.open.clear();
}

void simulator::complete(Queue queue, int pending) {
  for (auto& groups = groups_of(queue).committed; groups.size() > pending; groups.pop_front())
    for (auto& work : groups.front()) work();
}

inline float widened(unsigned short bits, bool bfloat) {
  return bfloat ? __builtin_bit_cast(float, unsigned(bits) << 16)
                : float(__builtin_bit_cast(_Float16, bits));
}
