// The instructions of src/cuda/arch, for the emulator. In every other block, what is asynchronous
// on a GPU happens as late as it may, so that a missing wait gives wrong results.

#pragma once

#define EMULATES_TENSOR_CORES
#include "emulated_cuda.h"

#include <algorithm>
#include <functional>

namespace emulation {

inline bool is_late() { return blockIdx.x % 2 == 1; }
inline int lane() { return block->current % 32; }

inline char* shared_at(unsigned address) {
  if (address >= kSharedBytes) abort();
  return block->dynamic_shared[rank_in_cluster()] + address;
}

/// Calls `work` as if this thread were in another block of its cluster, which must not have ended.
template <class Work> void in_block(int rank, Work work) {
  const int each = block->threads / kCluster;
  if (std::all_of(block->done + rank * each, block->done + (rank + 1) * each, std::identity()))
    abort();
  const unsigned own = std::exchange(blockIdx.x, blockIdx.x / kCluster * kCluster + rank);
  work();
  blockIdx.x = own;
}

/// The 128-byte swizzle.
inline uint16_t& swizzled(unsigned address) {
  return *reinterpret_cast<uint16_t*>(shared_at(address ^ (address >> 7 & 7) << 4));
}

inline float widen(uint16_t bits) {
  if (EMULATED_BFLOAT16) return __builtin_bit_cast(float, uint32_t{bits} << 16);
  return __builtin_bit_cast(_Float16, bits);
}

/// Element `k` of row `row`, from the left operands that the lanes of a warp offer.
inline float left_element(const Offer* offers, int row, int k) {
  uint16_t halves[8];
  memcpy(halves, &offers[row % 8 * 4 + k % 8 / 2], sizeof halves);
  return widen(halves[k / 8 * 4 + row / 8 * 2 + k % 2]);
}

/// Work that a thread has started, in the order in which it will end.
template <class Work> struct Pending {
  static constexpr int kRoom = 64;
  Work items[kRoom];
  int started, ended;

  static Pending& mine() {
    static thread_local auto* all = static_cast<Pending*>(calloc(kMostThreads, sizeof(Pending)));
    return all[block->current];
  }
  void start(const Work& work) {
    if (started - ended == kRoom) end_before(ended + 1);
    items[started++ % kRoom] = work;
    if (!is_late()) end_before(started);
  }
  void end_before(int count) {
    while (ended < count) items[ended++ % kRoom].run();
  }
};

struct Piece {
  unsigned address;
  const uint4* from;
  void run() const { *reinterpret_cast<uint4*>(shared_at(address)) = from ? *from : uint4{}; }
};

#ifndef EMULATED_MANTISSAS
#define EMULATED_MANTISSAS 0, 0
#endif
/// The bits of each factor's mantissa if they are float8, and else zeros.
constexpr int kMantissas[] = {EMULATED_MANTISSAS};
constexpr int kTerms = kMantissas[0] != 0 ? 32 : 16;

inline float widen_float8(uint8_t byte, int mantissa) {
  const float half = __builtin_bit_cast(_Float16, uint16_t((byte & 0x7f) << (10 - mantissa)));
  return (byte & 0x80 ? -half : half) * (mantissa == 3 ? 256 : 1);
}

/// One `wgmma` for one thread.
struct Matmul {
  float* d;
  int width;
  bool accumulates, transposes_a, transposes_b;
  uint64_t a, b; ///< Descriptors. `a` is zero if `rows` are given.
  float rows[2][kTerms];

  static float element(uint64_t descriptor, int mantissa, bool is_transposed, int outer, int k) {
    if (descriptor >> 62 != 1) abort();
    const unsigned start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
    const unsigned stride = (descriptor >> 32 & 0x3fff) * 16;
    const int row = is_transposed ? k : outer;
    if (mantissa != 0) {
      if (is_transposed) abort();
      const uint16_t pair = swizzled(start + row / 8 * stride + row % 8 * 128 + k / 2 * 2);
      return widen_float8(pair >> k % 2 * 8, mantissa);
    }
    const unsigned within = is_transposed ? outer / 64 * leading + outer % 64 * 2 : 2 * k;
    return widen(swizzled(start + row / 8 * stride + row % 8 * 128 + within));
  }

  void run() {
    const int first_row = block->current % 128 / 32 * 16 + lane() / 4;
    for (int i = 0; a != 0 && i < 2 * kTerms; ++i)
      rows[i / kTerms][i % kTerms] =
          element(a, kMantissas[0], transposes_a, first_row + i / kTerms * 8, i % kTerms);
    for (int i = 0; i < width / 4; ++i) {
      float* upper = d + i / 2 * 4 + i % 2;
      if (!accumulates) upper[0] = upper[2] = 0;
      for (int k = 0; k < kTerms; ++k) {
        const float factor =
            element(b, kMantissas[1], transposes_b, i / 2 * 8 + lane() % 4 * 2 + i % 2, k);
        upper[0] += rows[0][k] * factor;
        upper[2] += rows[1][k] * factor;
      }
    }
  }
};

/// As `DeviceQueue::map_tensor` writes it for the emulator.
struct TiledTensor {
  char* data;
  int64_t sizes[4], byte_strides[3], box_rows;

  /// Calls `visit(element of the box, element of the tensor or null)`.
  template <class Visit>
  void for_box(unsigned address, int x, int y, int z, int w, Visit visit) const {
    if (address % 1024 != 0 || z < 0 || z > sizes[2] || w >= sizes[3]) abort();
    for (int row = 0; row < box_rows; ++row) {
      char* first = data + (y + row) * byte_strides[0] + z * byte_strides[1] + w * byte_strides[2];
      for (int column = 0; column < 64; ++column) {
        const bool exists =
            z < sizes[2] && y + row >= 0 && y + row < sizes[1] && x + column < sizes[0];
        visit(swizzled(address + row * 128 + column * 2),
              exists ? reinterpret_cast<uint16_t*>(first) + x + column : nullptr);
      }
    }
  }
};

/// A store by TMA, or with no tensor an addition.
struct Store {
  unsigned address;
  const TiledTensor* tensor;
  int x, y, z, w;
  float* sums;

  void run() const {
    if (tensor != nullptr) {
      return tensor->for_box(address, x, y, z, w, [](uint16_t from, uint16_t* to) {
        if (to != nullptr) *to = from;
      });
    }
    for (int i = 0; i < x; ++i)
      atomicAdd(sums + i, reinterpret_cast<float*>(shared_at(address))[i]);
  }
};

struct MemoryBarrier {
  int64_t expected : 15, missing : 15, bytes : 32, phase : 2;

  static MemoryBarrier& at(unsigned address) {
    return *reinterpret_cast<MemoryBarrier*>(shared_at(address));
  }
  void change(int arrivals, int more_bytes) {
    ++block->progress;
    missing -= arrivals;
    bytes += more_bytes;
    if (missing < 0) abort();
    if (missing != 0 || bytes != 0) return;
    missing = expected;
    phase ^= 1;
  }
};

/// Where each of a thread's groups of `wgmma` instructions ends.
struct Groups {
  int ends[8], count;
  static Groups& mine() {
    static thread_local Groups all[kMostThreads];
    return all[block->current];
  }
};

} // namespace emulation

namespace warp {

inline char* dynamic_shared_memory() { return emulation::shared_at(0); }
inline unsigned address_of(const void* shared) {
  return static_cast<const char*>(shared) - dynamic_shared_memory();
}
inline unsigned unhoisted(unsigned value) { return value; }
inline void pin(float&) {}
inline void pin(unsigned&) {}
inline float fast_tanh(float x) { return std::tanh(x); }
inline float fast_sqrt(float x) { return std::sqrt(x); }

inline uint2 multiply_wide(unsigned a, unsigned b) {
  return {a * b, static_cast<unsigned>(uint64_t{a} * b >> 32)};
}
inline unsigned majority(unsigned a, unsigned b, unsigned c) { return (a & b) | (a & c) | (b & c); }
inline unsigned spread_signs(unsigned word, bool takes_upper_bytes) {
  word >>= takes_upper_bytes ? 16 : 0;
  return (word >> 7 & 1) * 0xffff | (word >> 15 & 1) * 0xffff0000;
}

template <int kBytes> uint64_t load_invariant(const void* from, bool guard) {
  uint64_t bits = 0;
  if (guard && reinterpret_cast<uintptr_t>(from) % kBytes != 0) abort();
  if (guard) memcpy(&bits, from, kBytes);
  return bits;
}

template <class T> void store_if(bool guard, T* to, T value) {
  if (guard) *to = value;
}

inline void add_to(float* sum, float value) { atomicAdd(sum, value); }
inline void add_unless_zero(float* sum, float value) {
  if (value != 0) atomicAdd(sum, value);
}

inline void copy_piece(unsigned address, const void* from, bool exists) {
  emulation::Pending<emulation::Piece>::mine().start(
      {address, exists ? static_cast<const uint4*>(from) : nullptr});
}
inline void await_pieces() {
  auto& pending = emulation::Pending<emulation::Piece>::mine();
  pending.end_before(pending.started);
}

template <bool kTransposes> void load_matrices(unsigned* four, unsigned address) {
  uint4 row = *reinterpret_cast<const uint4*>(emulation::shared_at(address));
  const emulation::Offer* rows = emulation::gather(row);
  const int group = emulation::lane() / 4, pair = emulation::lane() % 4;
  for (int m = 0; m < 4; ++m) {
    auto at = [&](int r, int c) -> unsigned {
      return reinterpret_cast<const uint16_t*>(rows + 8 * m + r)[c];
    };
    four[m] = kTransposes ? at(2 * pair, group) | at(2 * pair + 1, group) << 16
                          : at(group, 2 * pair) | at(group, 2 * pair + 1) << 16;
  }
}

template <class Half> void mma_sync(float* d, const unsigned* a, const unsigned* b) {
  const unsigned mine[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const emulation::Offer* offers = emulation::gather(mine);
  const int group = emulation::lane() / 4, pair = emulation::lane() % 4;
  for (int k = 0; k < 16; ++k) {
    const float rows[] = {emulation::left_element(offers, group, k),
                          emulation::left_element(offers, group + 8, k)};
    for (int column = 0; column < 2; ++column) {
      const auto* halves =
          reinterpret_cast<const uint16_t*>(offers + (2 * pair + column) * 4 + k % 8 / 2);
      const float factor = emulation::widen(halves[8 + k / 8 * 2 + k % 2]);
      d[column] += rows[0] * factor;
      d[2 + column] += rows[1] * factor;
    }
  }
}

} // namespace warp

namespace hopper {

inline bool is_leader() { return emulation::lane() == 0; }
inline void await_previous_kernel() {}
inline void allow_next_kernel() {}
template <int kCount> void shrink_registers() {}
template <int kCount> void grow_registers() {}
inline void publish_to_async_units() {}

template <int kCount> void sync_named_barrier(int name) {
  emulation::wait(emulation::block->named[emulation::rank_in_cluster()][name], kCount);
}
template <int kCount> void arrive_at_named_barrier(int name) {
  emulation::arrive(emulation::block->named[emulation::rank_in_cluster()][name], kCount);
}

inline void initialize_barrier(unsigned barrier, int threads) {
  emulation::MemoryBarrier::at(barrier) = {threads, threads, 0, 0};
}
inline void expect_bytes(unsigned barrier, int bytes) {
  emulation::MemoryBarrier::at(barrier).change(0, bytes);
}
inline void arrive_at(unsigned barrier) { emulation::MemoryBarrier::at(barrier).change(1, 0); }
inline void arrive_in_block(unsigned barrier, int rank) {
  emulation::in_block(rank, [&] { arrive_at(barrier); });
}
inline void sync_cluster() {
  emulation::wait(emulation::block->cluster, emulation::block->threads);
}
inline void arrive_after_pieces_at(unsigned barrier) {
  warp::await_pieces();
  arrive_at(barrier);
}
inline void await_phase(unsigned barrier, unsigned parity) {
  while ((emulation::MemoryBarrier::at(barrier).phase & 1) == parity) emulation::yield();
  ++emulation::block->progress;
}

inline void tma_load(unsigned address, const void* map, int x, int y, int z, int w,
                     unsigned barrier) {
  const auto* tensor = static_cast<const emulation::TiledTensor*>(map);
  tensor->for_box(address, x, y, z, w,
                  [](uint16_t& to, const uint16_t* from) { to = from ? *from : 0; });
  emulation::MemoryBarrier::at(barrier).change(0, static_cast<int>(-128 * tensor->box_rows));
}
inline void tma_multicast(unsigned address, const void* map, int x, int y, int z, int w,
                          unsigned barrier, uint16_t blocks) {
  for (int rank = 0; rank < emulation::kCluster; ++rank) {
    if (blocks >> rank & 1)
      emulation::in_block(rank, [&] { tma_load(address, map, x, y, z, w, barrier); });
  }
}
inline void tma_prefetch(const void*, int, int, int, int) {}
inline void tma_store(unsigned address, const void* map, int x, int y, int z, int w) {
  emulation::Pending<emulation::Store>::mine().start(
      {address, static_cast<const emulation::TiledTensor*>(map), x, y, z, w});
}
inline void tma_add(unsigned address, float* sums, int bytes) {
  emulation::Pending<emulation::Store>::mine().start({address, nullptr, bytes / 4, 0, 0, 0, sums});
}
inline void commit_stores() {}
inline void await_stores() {
  auto& pending = emulation::Pending<emulation::Store>::mine();
  pending.end_before(pending.started);
}

inline void store_matrices(const unsigned* four, unsigned address) {
  const emulation::Offer* offers = emulation::gather(uint4{four[0], four[1], four[2], four[3]});
  unsigned row[4];
  for (int pair = 0; pair < 4; ++pair)
    row[pair] = reinterpret_cast<const unsigned*>(offers + emulation::lane() % 8 * 4 +
                                                  pair)[emulation::lane() / 8];
  *reinterpret_cast<uint4*>(emulation::shared_at(address)) = {row[0], row[1], row[2], row[3]};
}

template <int kTransposesA, int kTransposesB, int kValues>
void wgmma(float (&d)[kValues], uint64_t a, uint64_t b, int accumulate) {
  emulation::Pending<emulation::Matmul>::mine().start(
      {d, 2 * kValues, accumulate != 0, kTransposesA != 0, kTransposesB != 0, a, b});
}

template <int kTransposesB, int kValues>
void wgmma(float (&d)[kValues], const unsigned* a, uint64_t b, int accumulate) {
  const emulation::Offer* offers = emulation::gather(uint4{a[0], a[1], a[2], a[3]});
  emulation::Matmul work{d, 2 * kValues, accumulate != 0, false, kTransposesB != 0, 0, b};
  for (int i = 0; i < 32; ++i)
    work.rows[i / 16][i % 16] =
        emulation::left_element(offers, emulation::lane() / 4 + i / 16 * 8, i % 16);
  emulation::Pending<emulation::Matmul>::mine().start(work);
}

inline void fence_wgmma() {}
inline void commit_wgmma() {
  emulation::Groups& groups = emulation::Groups::mine();
  groups.ends[groups.count++ % 8] = emulation::Pending<emulation::Matmul>::mine().started;
}
template <int kPending> void await_wgmma() {
  const emulation::Groups& groups = emulation::Groups::mine();
  emulation::Pending<emulation::Matmul>::mine().end_before(
      groups.ends[(groups.count + 7 - kPending) % 8]);
}

} // namespace hopper
