// Just enough of CUDA to run a generated kernel on a CPU. The threads of a block are fibers that
// take turns, and change only at barriers and shuffles. Every other block takes its threads in
// reverse, so that a missing barrier gives wrong results.

#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): these are CUDA's names.
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct alignas(8) uint2 {
  unsigned words[2];
};
struct alignas(16) uint4 {
  unsigned words[4];
};
struct Position {
  unsigned x, y, z;
};
static thread_local Position threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr int kMostThreads = 1024;
constexpr size_t kStack = 64 << 10;

struct Barrier {
  int waiting, generation;
};

struct Block {
  ucontext_t scheduler, fibers[kMostThreads];
  bool done[kMostThreads];
  uint64_t offers[kMostThreads];
  Barrier all, warps[kMostThreads / 32];
  int threads, current;
  bool failed;
  void** arguments;
};
static thread_local Block* block;

inline void yield() { swapcontext(&block->fibers[block->current], &block->scheduler); }

inline void wait(Barrier& barrier, int count) {
  int generation = barrier.generation;
  if (++barrier.waiting == count) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield();
}

template <class T> T exchange(T mine, int from_lane) {
  int me = block->current;
  if (block->threads % 32 != 0) abort(); // A shuffle needs whole warps.
  memcpy(&block->offers[me], &mine, sizeof mine);
  wait(block->warps[me / 32], 32);
  if (from_lane >= 0) memcpy(&mine, &block->offers[me / 32 * 32 + from_lane], sizeof mine);
  wait(block->warps[me / 32], 32);
  return mine;
}

template <class... Parameters, size_t... k>
void call(void (*kernel)(Parameters...), std::index_sequence<k...>) {
  // A kernel's arguments need not be aligned in the caller's memory.
  auto argument = []<class T>(void* from, T*) {
    std::remove_const_t<T> value;
    memcpy(&value, from, sizeof value);
    return value;
  };
  kernel(argument(block->arguments[k], static_cast<Parameters*>(nullptr))...);
}

template <class... Parameters> void run_thread(void (*kernel)(Parameters...)) {
  call(kernel, std::index_sequence_for<Parameters...>());
  block->done[block->current] = true;
}

/// Returns whether a thread failed a check.
inline bool run_block(void (*thread)(), void** arguments) {
  int across = blockDim.x, threads = across * blockDim.y;
  if (threads > kMostThreads || gridDim.y > 65535) abort();
  static thread_local char* stacks = static_cast<char*>(malloc(threads * kStack));
  static thread_local auto* state = static_cast<Block*>(calloc(1, sizeof(Block)));
  block = state;
  block->all = {};
  block->threads = threads;
  block->failed = false;
  block->arguments = arguments;
  for (int t = 0; t < threads; ++t) {
    block->done[t] = false;
    block->warps[t / 32] = {};
    getcontext(&block->fibers[t]);
    block->fibers[t].uc_stack = {stacks + t * kStack, 0, kStack};
    block->fibers[t].uc_link = &block->scheduler;
    makecontext(&block->fibers[t], thread, 0);
  }
  for (bool running = true; running && !block->failed;) {
    running = false;
    for (int turn = 0; turn < threads && !block->failed; ++turn) {
      int t = (blockIdx.x + blockIdx.y) % 2 == 0 ? turn : threads - 1 - turn;
      if (block->done[t]) continue;
      running = true;
      block->current = t;
      threadIdx = {static_cast<unsigned>(t % across), static_cast<unsigned>(t / across)};
      swapcontext(&block->scheduler, &block->fibers[t]);
    }
  }
  return block->failed;
}

/// Blocks run on several of torch's threads.
template <class T, class Change> T update(T* at, const Change& change) {
  T seen = *at;
  for (T next = change(seen);
       !__atomic_compare_exchange(at, &seen, &next, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);) {
    next = change(seen);
  }
  return seen;
}

} // namespace emulation

inline void __syncthreads() { emulation::wait(emulation::block->all, emulation::block->threads); }

template <class T> T __shfl_xor_sync(unsigned, T x, int gap) {
  return emulation::exchange(x, (emulation::block->current % 32) ^ gap);
}
template <class T> T __shfl_up_sync(unsigned, T x, int gap) {
  return emulation::exchange(x, emulation::block->current % 32 - gap);
}

inline void __assertfail(const char*, const char*, unsigned, const char*, size_t) {
  emulation::block->failed = true;
  emulation::yield();
}

template <class T> T atomicAdd(T* at, T x) {
  return emulation::update(at, [=](T old) { return old + x; });
}
template <class T> T atomicMin(T* at, T x) {
  return emulation::update(at, [=](T old) { return old < x ? old : x; });
}
template <class T> T atomicMax(T* at, T x) {
  return emulation::update(at, [=](T old) { return old > x ? old : x; });
}
template <class T> T atomicCAS(T* at, T expected, T x) {
  return emulation::update(at, [=](T old) { return old == expected ? x : old; });
}

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

/// Defines `emulated_entry`, which runs one block of a grid. See `emulate` in runtime/launches.cpp.
#define EMULATE(kernel)                                                                            \
  extern "C" __attribute__((visibility("default"))) bool emulated_entry(                           \
      void** arguments, const Position* grid, const Position* block, int64_t number) {             \
    gridDim = *grid;                                                                               \
    blockDim = *block;                                                                             \
    blockIdx = {unsigned(number % grid->x), unsigned(number / grid->x % grid->y),                  \
                unsigned(number / grid->x / grid->y)};                                             \
    return emulation::run_block([] { emulation::run_thread(kernel); }, arguments);                 \
  }
