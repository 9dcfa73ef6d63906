#include "runtime/cpu_pool.h"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

namespace hotpass::pool {
namespace {

constexpr size_t kHeader = 64;      // Before each block; it holds the block's size.
constexpr size_t kSmall = 64 << 10; // The system's allocator keeps these well enough.

struct Pool {
  std::mutex mutex;
  std::multimap<size_t, void*> idle;
  size_t idle_bytes = 0;
  size_t used_bytes = 0;
  size_t peak_bytes = 0;
};

Pool& the_pool() {
  static Pool* const pool = [] {
    // A forked child must not inherit the lock from a thread that it does not have.
    auto unlock = [] { the_pool().mutex.unlock(); };
    auto* made = new Pool;
    pthread_atfork([] { the_pool().mutex.lock(); }, unlock, unlock);
    return made;
  }();
  return *pool;
}

size_t& size_of(void* block) { return *static_cast<size_t*>(block); }

void* fresh_block(size_t size) {
  void* block = std::aligned_alloc(kHeader, size);
  if (block != nullptr) size_of(block) = size;
  return block;
}

void* large_block(size_t size) {
  Pool& pool = the_pool();
  std::lock_guard lock(pool.mutex);
  void* block = nullptr;
  if (auto fit = pool.idle.lower_bound(size); fit != pool.idle.end() && fit->first <= 2 * size) {
    // Of equal blocks, the one that came back last is the likeliest to be in the cache.
    fit = std::prev(pool.idle.upper_bound(fit->first));
    block = fit->second;
    pool.idle_bytes -= fit->first;
    pool.idle.erase(fit);
  } else {
    while (!pool.idle.empty() &&
           pool.used_bytes + pool.idle_bytes + size > pool.peak_bytes * 3 / 2) {
      pool.idle_bytes -= pool.idle.begin()->first;
      std::free(pool.idle.extract(pool.idle.begin()).mapped());
    }
    block = fresh_block(size);
    if (block == nullptr) return nullptr;
  }
  pool.used_bytes += size_of(block);
  pool.peak_bytes = std::max(pool.peak_bytes, pool.used_bytes);
  return block;
}

} // namespace

void* acquire(size_t bytes) {
  if (bytes > SIZE_MAX / 4) return nullptr;
  size_t size = (bytes + 2 * kHeader - 1) / kHeader * kHeader;
  void* block = size < kSmall ? fresh_block(size) : large_block(size);
  return block == nullptr ? nullptr : static_cast<char*>(block) + kHeader;
}

void release(void* memory) {
  void* block = static_cast<char*>(memory) - kHeader;
  size_t size = size_of(block);
  if (size < kSmall) return std::free(block);
  Pool& pool = the_pool();
  std::lock_guard lock(pool.mutex);
  pool.used_bytes -= size;
  pool.idle_bytes += size;
  pool.idle.emplace(size, block);
}

} // namespace hotpass::pool
