// What the runner offers to kernels and to models of device headers. It includes nothing, because
// parsing one standard header takes longer than compiling a kernel.
#pragma once

struct dim3 {
  unsigned x, y, z;
};

// These describe the fiber that is running.
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* shared_memory;

namespace simulator {

[[noreturn]] void fail(const char* why);

// Lets other threads run until `ready(context)`. If none of them can, the run fails as a deadlock.
void wait(bool (*ready)(const void*), const void* context);

template <class Ready>
void wait_until(const Ready& ready) {
  wait([](const void* context) -> bool { return (*static_cast<const Ready*>(context))(); }, &ready);
}

// One of a block's 16 barriers, which opens when `threads` have arrived.
void barrier(int id, int threads, bool waits = true);

// Meets the rest of this thread's warp (32) or warpgroup (128).
void sync_group(int threads);

// To exchange values, a group's threads publish, sync, peek at each other, and sync again.
void publish(const void* value);
const void* peek(int thread);

// A thread's asynchronous work goes in groups. Completing does all but the last `pending` of them.
enum Queue { LOADS, STORES, PRODUCTS, QUEUES };
void commit(Queue queue);
void complete(Queue queue, int pending);

}  // namespace simulator
