// Just enough of CUDA to run a generated kernel on a CPU. The threads of a block are fibers that
// take turns, and change only at barriers and shuffles. Every other block takes its threads in
// reverse, so that a missing barrier gives wrong results. The blocks of a cluster run together, as
// one `Block` with a shared memory for each.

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
#define __grid_constant__
#define __cluster_dims__(...)
#ifndef EMULATED_CLUSTER
#define EMULATED_CLUSTER 1
#endif

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct Position {
  unsigned x, y, z;
};
static thread_local Position threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr int kMostThreads = 1024;
constexpr size_t kStack = 128 << 10;
constexpr size_t kSharedBytes = 227 << 10;
constexpr int kCluster = EMULATED_CLUSTER;

struct Barrier {
  int waiting, generation;
};

/// What a thread shows the other lanes of its warp.
struct Offer {
  uint64_t words[4];
};

/// A place to jump back to. Unlike `swapcontext`, a jump needs no system call.
struct Resumption {
  void* words[5];
};

struct Block {
  alignas(1024) char dynamic_shared[kCluster][kSharedBytes];
  ucontext_t starts[kMostThreads];
  Resumption scheduler, fibers[kMostThreads];
  bool has_started[kMostThreads], done[kMostThreads];
  Offer offers[2][kMostThreads]; ///< A warp's collectives take the two in turn.
  Barrier cluster, all[kCluster], warps[kMostThreads / 32], named[kCluster][16];
  int threads, current;
  uint64_t progress; ///< Counts what could let a waiting thread go on.
  bool failed;
  void** arguments;
};
static thread_local Block* block;

inline int rank_in_cluster() { return blockIdx.x % kCluster; }

[[gnu::noinline, gnu::no_sanitize_address]] inline void jump(Resumption& to) {
  __builtin_longjmp(to.words, 1);
}

[[gnu::noinline]] inline void yield() {
  if (__builtin_setjmp(block->fibers[block->current].words) == 0) jump(block->scheduler);
}

[[gnu::noinline]] inline void resume(int thread) {
  if (__builtin_setjmp(block->scheduler.words) != 0) return;
  if (std::exchange(block->has_started[thread], true)) jump(block->fibers[thread]);
  setcontext(&block->starts[thread]);
}

inline void arrive(Barrier& barrier, int count) {
  ++block->progress;
  if (++barrier.waiting == count) barrier = {0, barrier.generation + 1};
}

inline void wait(Barrier& barrier, int count) {
  int generation = barrier.generation;
  arrive(barrier, count);
  while (barrier.generation == generation) yield();
  ++block->progress;
}

/// Gives what all lanes of the warp have passed. It lasts until the warp's next collective.
template <class T> const Offer* gather(const T& mine) {
  static_assert(sizeof mine <= sizeof(Offer));
  int me = block->current;
  if (block->threads % 32 != 0) abort(); // A collective needs whole warps.
  Barrier& barrier = block->warps[me / 32];
  Offer* offers = block->offers[barrier.generation % 2];
  memcpy(&offers[me], &mine, sizeof mine);
  wait(barrier, 32);
  return offers + me / 32 * 32;
}

template <class T> T exchange(T mine, int from_lane) {
  const Offer* offers = gather(mine);
  if (from_lane >= 0) memcpy(&mine, &offers[from_lane], sizeof mine);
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
  ++block->progress;
  jump(block->scheduler);
}

/// Returns whether a thread failed a check.
inline bool run_block(void (*thread)(), void** arguments) {
  if (rank_in_cluster() != 0) return false;
  const int across = blockDim.x, each = across * blockDim.y, threads = kCluster * each;
  const unsigned first = blockIdx.x;
  if (threads > kMostThreads || gridDim.y > 65535) abort();
  static thread_local char* stacks = static_cast<char*>(malloc(threads * kStack));
  static thread_local auto* state =
      static_cast<Block*>(aligned_alloc(alignof(Block), sizeof(Block)));
  block = state;
  block->cluster = {};
  memset(block->all, 0, sizeof block->all);
  memset(block->named, 0, sizeof block->named);
#ifdef EMULATES_TENSOR_CORES
  memset(block->dynamic_shared, 0xff, sizeof block->dynamic_shared); // NaNs
#endif
  block->threads = threads;
  block->failed = false;
  block->arguments = arguments;
  for (int t = 0; t < threads; ++t) {
    block->done[t] = block->has_started[t] = false;
    block->warps[t / 32] = {};
    getcontext(&block->starts[t]);
    block->starts[t].uc_stack = {stacks + t * kStack, 0, kStack};
    makecontext(&block->starts[t], thread, 0);
  }
  for (bool running = true; running && !block->failed;) {
    running = false;
    const uint64_t progress = block->progress;
    for (int turn = 0; turn < threads && !block->failed; ++turn) {
      int t = (first / kCluster + blockIdx.y) % 2 == 0 ? turn : threads - 1 - turn;
      if (block->done[t]) continue;
      running = true;
      block->current = t;
      threadIdx = {static_cast<unsigned>(t % across), static_cast<unsigned>(t % each / across)};
      blockIdx.x = first + t / each;
      resume(t);
    }
    if (running && !block->failed && block->progress == progress) abort(); // A deadlock.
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

inline void __syncthreads() {
  emulation::wait(emulation::block->all[emulation::rank_in_cluster()], blockDim.x * blockDim.y);
}
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <class T> T __shfl_xor_sync(unsigned, T x, int gap) {
  return emulation::exchange(x, (emulation::block->current % 32) ^ gap);
}
template <class T> T __shfl_up_sync(unsigned, T x, int gap) {
  return emulation::exchange(x, emulation::block->current % 32 - gap);
}

template <class T> T __shfl_sync(unsigned, T x, int lane) { return emulation::exchange(x, lane); }
inline void __syncwarp() { emulation::gather(0); }

inline unsigned __ballot_sync(unsigned, bool holds) {
  const emulation::Offer* offers = emulation::gather(uint64_t{holds});
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= offers[lane].words[0] << lane;
  return bits;
}
inline unsigned __reduce_max_sync(unsigned, unsigned x) {
  const emulation::Offer* offers = emulation::gather(uint64_t{x});
  for (int lane = 0; lane < 32; ++lane) x = x > offers[lane].words[0] ? x : offers[lane].words[0];
  return x;
}
inline bool __any_sync(unsigned lanes, bool holds) { return __ballot_sync(lanes, holds) != 0; }

inline void __assertfail(const char*, const char*, unsigned, const char*, size_t) {
  emulation::block->failed = true;
  emulation::yield();
}

template <class T> T atomicAdd(T* at, std::type_identity_t<T> x) {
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

template <class T> T min(T a, std::type_identity_t<T> b) { return a < b ? a : b; }
template <class T> T max(T a, std::type_identity_t<T> b) { return a > b ? a : b; }
template <class T> T __ldcs(const T* at) { return *at; }
template <class T> T __ldcg(const T* at) { return *at; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(static_cast<int>(x)); }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << min(shift, 32) >> 32;
}
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
#define __log2f log2f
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
