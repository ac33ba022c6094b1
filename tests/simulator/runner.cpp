// Runs one launch: `runner kernel.so memory`, with the launch described on standard input.
//
// A warp runs until all its threads wait, and only then the next, so that one warp gets as far ahead
// of the others as the barriers allow and a missing barrier shows. Blocks run one by one in a
// shuffled order, or all at once if they cooperate.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "simulator.h"

extern "C" void __asan_poison_memory_region(const volatile void*, size_t);
extern "C" const char* __asan_default_options() {
  return "detect_leaks=0:detect_stack_use_after_return=0:print_legend=0";
}

dim3 threadIdx, blockIdx, blockDim, gridDim;
unsigned char* shared_memory;

namespace {

constexpr size_t stack_bytes = 256 << 10;

struct Barrier {
  int arrived, generation;
};

struct Fiber {
  void* resume[5];
  bool started, running;
  bool (*ready)(const void*);
  const void *context, *published;
};

struct Block {
  dim3 index;
  unsigned char* shared;
  Barrier named[16], warps[32], warpgroups[8];
  Fiber* fibers;
};

void (*kernel)(void**);
void** arguments;
void* scheduler[5];
Block* block;

Fiber& fiber() { return block->fibers[threadIdx.x]; }

// Unlike swapcontext, these make no system call.
[[gnu::noipa, noreturn]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void suspend() {
  if (!__builtin_setjmp(fiber().resume)) jump(scheduler);
}

void run_fiber() {
  for (;; suspend()) {
    kernel(arguments);
    fiber().running = false;
  }
}

[[gnu::noipa]] void resume() {
  if (__builtin_setjmp(scheduler)) return;
  if (fiber().started) jump(fiber().resume);
  fiber().started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  start.uc_stack.ss_size = stack_bytes;
  makecontext(&start, run_fiber, 0);
  setcontext(&start);
}

bool run_warp(unsigned first) {
  bool ran = false;
  for (unsigned thread = first; thread < first + 32; ++thread) {
    threadIdx.x = thread;
    Fiber& next = fiber();
    if (!next.running || (next.ready && !next.ready(next.context))) continue;
    next.ready = nullptr;
    resume();
    ran = true;
  }
  return ran;
}

void run_blocks(Block* blocks, long count) {
  for (bool ran = true; ran;) {
    ran = false;
    for (block = blocks; block < blocks + count; ++block) {
      blockIdx = block->index;
      shared_memory = block->shared;
      for (unsigned first = 0; first < blockDim.x; first += 32)
        while (run_warp(first)) ran = true;
    }
  }
  for (block = blocks; block < blocks + count; ++block)
    for (blockIdx = block->index, threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
      if (fiber().running) simulator::fail("deadlock");
}

void reset(Block& fresh, long index, long shared_bytes) {
  fresh = {{unsigned(index % gridDim.x), unsigned(index / gridDim.x % gridDim.y),
            unsigned(index / gridDim.x / gridDim.y)},
           fresh.shared, {}, {}, {}, fresh.fibers};
  memset(fresh.shared, 0xff, shared_bytes);  // NaN in every float type.
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fresh.fibers[thread].running = true;
}

void meet(Barrier& barrier, int threads, bool waits) {
  const int generation = barrier.generation;
  if (++barrier.arrived == threads) barrier = {0, generation + 1};
  if (waits) simulator::wait_until([&] { return barrier.generation != generation; });
}

long number() {
  long value;
  if (scanf("%ld", &value) != 1) simulator::fail("the launch's description is too short");
  return value;
}

}  // namespace

void simulator::fail(const char* why) {
  fprintf(stderr, "%s, in thread %u of block (%u, %u, %u)\n", why, threadIdx.x, blockIdx.x,
          blockIdx.y, blockIdx.z);
  _exit(1);
}

void simulator::wait(bool (*ready)(const void*), const void* context) {
  fiber().ready = ready;
  fiber().context = context;
  suspend();
}

void simulator::barrier(int id, int threads, bool waits) { meet(block->named[id], threads, waits); }

void simulator::sync_group(int threads) {
  meet((threads == 32 ? block->warps : block->warpgroups)[threadIdx.x / threads], threads, true);
}

void simulator::publish(const void* value) { fiber().published = value; }

const void* simulator::peek(int thread) { return block->fibers[thread].published; }

int main(int, char** paths) {
  void* library = dlopen(paths[1], RTLD_NOW);
  if (!library) simulator::fail(dlerror());
  kernel = reinterpret_cast<void (*)(void**)>(dlsym(library, "simulated_kernel"));

  void* base = reinterpret_cast<void*>(number());
  if (mmap(base, number(), PROT_READ | PROT_WRITE, MAP_SHARED, open(paths[2], O_RDWR), 0) != base)
    simulator::fail("global memory cannot be mapped");
  for (long fences = number(); fences--;) {
    const long start = number();
    __asan_poison_memory_region(reinterpret_cast<void*>(start), number());
  }
  const long count = number();
  arguments = new void*[count];
  for (long i = 0; i < count; ++i) arguments[i] = reinterpret_cast<void*>(number());
  gridDim = {unsigned(number()), unsigned(number()), unsigned(number())};
  blockDim = {unsigned(number()), 1, 1};
  const long shared_bytes = number(), total = long(gridDim.x) * gridDim.y * gridDim.z;
  const long resident = number() ? total : 1;

  Block* blocks = new Block[resident]();
  for (long i = 0; i < resident; ++i) {
    blocks[i].fibers = new Fiber[blockDim.x]();
    if (posix_memalign(reinterpret_cast<void**>(&blocks[i].shared), 1024, shared_bytes)) return 1;
  }
  constexpr long prime = 2147483647;  // So that multiplying by it permutes the blocks.
  const bool is_reversed = getenv("SIMULATOR_REVERSES_BLOCKS");
  for (long first = 0; first < total; first += resident) {
    for (long i = 0; i < resident; ++i) {
      const long turn = is_reversed ? total - first - i : first + i + 1;
      reset(blocks[i], turn * prime % total, shared_bytes);
    }
    run_blocks(blocks, resident);
  }
  _exit(0);
}
