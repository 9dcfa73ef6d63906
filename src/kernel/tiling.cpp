#include "kernel/tiling.h"

#include <bit>

#include "kernel/schedule.h"
#include "support/integers.h"

namespace hotpass {
namespace {

constexpr int kWarp = 32;
constexpr int kBlock = 256;
constexpr int kLargestBlock = 1024;
constexpr int kMostKeptRegisters = 80, kMostLoadedRegisters = 24;
/// A thread whose loads and sums would take more registers takes half as many lanes.
constexpr int kMostRegisters = 96;
/// With more than this for its loads alone, few blocks fit a processor, and smaller ones fill it
/// better.
constexpr int kManyLoadedRegisters = 32;
constexpr int kTotalsAcross = 4, kFewestTotalsBlocks = 32;
constexpr int64_t kTallestGrid = 65535;

/// The power of two at or above `n`, kept within the limits.
int power_of_two(int64_t n, int least, int most) {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(n, least, most))));
}

Expr between(Expr least, Expr value, Expr most) { return max(least, min(value, most)); }

/// The accesses that are made for each element, with the given number of lanes.
std::vector<Operation> element_accesses(const Kernel& kernel, int lanes) {
  std::vector<Operation> accesses = lower(kernel, lanes, DType::i64).code;
  std::erase_if(accesses, [](const Operation& i) {
    return i.code == Code::store ? i.level != Level::element : i.code != Code::load || !i.by_column;
  });
  return accesses;
}

/// Whether each element reads many places that lie apart, as a short sum along a row does. One
/// element is then enough work for a thread.
bool reads_far_apart(const Kernel& kernel) {
  constexpr int64_t kMany = 8;
  auto is_load = [](const Instruction& i) { return i.code == Code::load; };
  if (kernel.is_rowwise() || std::ranges::count_if(kernel.code, is_load) < kMany) return false;
  std::vector<Operation> accesses = element_accesses(kernel, 4);
  int64_t apart = std::ranges::count(accesses, Access::scattered, &Operation::access);
  return apart >= kMany && 4 * apart >= 3 * std::ssize(accesses);
}

/// Wide accesses need alignment. Where a store cannot have it, single elements are faster, because
/// neighbouring threads then still write neighbouring bytes.
int cuda_lanes(const Kernel& kernel, const Target& target) {
  if (reads_far_apart(kernel)) return 1;
  int narrowest = 4;
  for (const Instruction& i : kernel.code) {
    if (i.is_access()) narrowest = std::min(narrowest, size_of(i.dtype));
    if (i.scattered && i.math != Math::second) {
      bool has_vector_atomic =
          target.has_vector_atomics() && i.math == Math::add && i.dtype == DType::f32;
      if (!has_vector_atomic) return 1;
    }
  }
  for (int lanes = narrowest < 4 && !kernel.scatters() ? 8 : 4; lanes > 1; lanes /= 2) {
    if (lanes > kernel.columns.hint()) continue;
    int wide = 0;
    int narrow = 0;
    bool stores_are_wide = true;
    for (const Operation& access : element_accesses(kernel, lanes)) {
      if (access.access == Access::aligned) ++wide;
      if (access.access == Access::contiguous) ++narrow;
      stores_are_wide &= access.code != Code::store || access.access == Access::aligned;
    }
    if (stores_are_wide && wide > 0 && wide >= narrow) return lanes;
  }
  return 1;
}

void tile_rows(Tiling& t, const Kernel& kernel, Expr chunks, bool is_split) {
  bool sums_columns = kernel.has(Code::reduce_column);
  int64_t count = std::max<int64_t>(chunks.hint(), 1);
  t.loops = is_split || kernel.has(Code::scan_row) || kernel.columns == 0 ||
            kernel.columns.constant().value_or(kUnbounded) >
                (sums_columns ? kLongestResidentRow : 2 * kLongestResidentRow);
  if (t.loops) {
    t.unroll = kernel.has(Code::scan_row) ? 1 : t.lanes == 1 ? 8 : 2;
    // Without vectors, as in a copy of logits of an odd length, half the block measured faster.
    const int most = is_split ? kBlock : t.unroll > 2 ? kLargestBlock / 2 : kLargestBlock;
    t.across = power_of_two(count / t.unroll / 2, kWarp, most);
    t.unroll = static_cast<int>(std::min<int64_t>(t.unroll, divide_up(count, t.across)));
    if (t.across == kLargestBlock && !kernel.has(Code::scan_row) && chunks.constant()) {
      // Threads past the row's end still do the arithmetic, so the last round should be full.
      int64_t rounds = divide_up(count, int64_t{t.across} * t.unroll);
      t.across = static_cast<int>(divide_up(count, rounds * t.unroll * kWarp) * kWarp);
    }
  } else if (count <= kWarp) {
    t.across = power_of_two(count, 1, kWarp);
  } else {
    // One warp to a row needs no barrier, but column sums leave no registers for long shares.
    int64_t share = (sums_columns ? 8 : count * t.lanes <= 32 * kWarp ? 32 : 16) / t.lanes;
    share = std::max(share, divide_up(count, 640));
    t.across = static_cast<int>(divide_up(divide_up(count, share), kWarp) * kWarp);
    t.unroll = static_cast<int>(divide_up(count, t.across));
  }
  t.down = is_split ? 1 : std::max(kBlock / t.across, 1);
}

void tile_elements(Tiling& t, const Kernel& kernel, Expr chunks, bool may_split) {
  t.loops = false;
  t.unroll =
      t.lanes == 1 && chunks.hint() >= 4 * kWarp && may_split && !reads_far_apart(kernel) ? 4 : 1;
  // A thread that must first look its row up takes more of it, or too few loads are in flight.
  bool looks_up = std::ranges::any_of(kernel.code, [](auto& i) { return i.code == Code::require; });
  if (looks_up && kernel.rows != 1 && chunks.hint() >= 8 * kBlock &&
      !kernel.has(Code::reduce_column))
    t.unroll = 4;
  // So does one that follows a chain of indices, while its neighbours still cover 128 bytes.
  auto indices = std::ranges::count(kernel.code, Code::require, &Instruction::code);
  if (kernel.scatters() && indices > 2 && kernel.rows != 1)
    t.unroll = std::max(t.unroll, static_cast<int>(std::clamp<int64_t>(chunks.hint() / 8, 1, 4)));
  int64_t count = divide_up(std::max<int64_t>(chunks.hint(), 1), t.unroll);
  if (kernel.has(Code::reduce_column)) {
    // Narrow blocks, so that there are many, unless rows are long enough for wide ones.
    t.across = power_of_two(count, 1,
                            !may_split            ? kTotalsAcross
                            : count >= 4 * kBlock ? kBlock / 2
                                                  : kWarp);
  } else if (!chunks.constant()) {
    t.across = power_of_two(count, kernel.rows == 1 ? kBlock : kWarp, kBlock);
  } else {
    t.across = static_cast<int>(count <= kBlock       ? count
                                : count % kBlock == 0 ? kBlock
                                                      : kBlock / 2);
  }
  int64_t rows = kernel.rows.constant().value_or(kBlock);
  t.down = static_cast<int>(std::clamp<int64_t>(rows, 1, kBlock / t.across));
  t.grid_across = max(ceil_div(chunks, t.across * t.unroll), 1);
}

/// The registers of a thread that walks down its columns.
struct ColumnWalk {
  int coefficients = 0; ///< Loads that are the same for each row, such as a channel's mean.
  int kept = 0;         ///< For those and for its sums.
  int loaded = 0;       ///< For the loads of one row.

  int registers() const { return kept + loaded; }
};

ColumnWalk column_walk(const Kernel& kernel, const Tiling& t) {
  ColumnWalk walk;
  if (kernel.rows == 1 || kernel.is_rowwise()) return walk;
  LoweredKernel lowered = lower(kernel, t.lanes, DType::i64);
  for (const Schedule::Phase& phase : make_schedule(lowered, true).phases) {
    for (Id id : phase.sweep) {
      const Operation& op = lowered.code[id];
      auto words = [&](int bytes) { return t.unroll * std::max(t.lanes * bytes / 4, 1); };
      if (op.code == Code::load && op.by_row) {
        walk.loaded += words(size_of(op.dtype));
      } else if (op.code == Code::load || op.code == Code::reduce_column) {
        walk.coefficients += op.code == Code::load ? 1 : 0;
        walk.kept += words(std::max(size_of(op.dtype), 4));
      }
    }
  }
  return walk;
}

/// Each column's sums and coefficients stay in registers, so the grid is one wave of blocks, each
/// of which takes many rows. Where that leaves room for fewer threads, each loads more rows at
/// once.
void plan_wave(Tiling& t, const Kernel& kernel, const ColumnWalk& walk, bool is_alone) {
  int registers = walk.registers();
  int threads = kernel.is_rowwise()          ? 768
                : is_alone || registers > 40 ? 512
                : registers > 32             ? 768
                                             : 1024;
  t.blocks_per_processor = std::max(threads / (t.across * t.down), 1);
  if (walk.loaded == 0 || t.unroll != 1) return;
  // The bytes that a processor must have in flight to keep its share of the memory busy.
  int wanted = (is_alone ? 64 : threads == 1024 ? 32 : 48) << 10;
  t.depth = power_of_two(divide_up(wanted, 4 * walk.loaded * threads), 1, 4);
}

TileShape tile_for_loads(const Kernel& kernel) {
  constexpr int kSide = 64; // 128 bytes of 16-bit floats.
  int columns =
      static_cast<int>(std::min<int64_t>(kernel.columns.constant().value_or(kSide), kSide));
  int rows = std::min(
      static_cast<int>(std::bit_floor(static_cast<unsigned>(kTileElements / columns))), kBlock);
  return {rows, columns};
}

Tiling transposing_tiling(const Kernel& kernel, TileShape tile) {
  return {.across = kBlock,
          .loops = false,
          .grid_across = max(ceil_div(kernel.columns, tile.columns), 1),
          .grid_down = between(1, ceil_div(kernel.rows, tile.rows), kTallestGrid),
          .tile = tile};
}

/// Each thread walks down its own columns, so only its loads of later rows hide the wait for
/// memory.
Tiling column_scan_tiling(const Kernel& kernel, const Target& target) {
  constexpr int kMostLoaded = 32; // Registers.
  Tiling t{.lanes = cuda_lanes(kernel, target), .loops = false};
  auto threads_each = [&] { return kernel.columns.hint() / t.lanes / target.processors; };
  while (t.lanes > 1 && threads_each() < 2 * kBlock) t.lanes /= 2;
  t.across = power_of_two(threads_each() / 4, kWarp, kBlock / 2);
  t.depth = std::clamp(kMostLoaded / std::max(column_walk(kernel, t).loaded, 1), 1, 8);
  t.grid_across = max(ceil_div(kernel.columns, t.lanes * t.across), 1);
  return t;
}

Tiling cuda_tiling(const Kernel& kernel, const Target& target, bool may_split) {
  if (!transposed_stores(kernel).empty()) return transposing_tiling(kernel, kStoreTile);
  if (!transposed_loads(kernel).empty()) return transposing_tiling(kernel, tile_for_loads(kernel));
  if (kernel.has(Code::scan_column)) return column_scan_tiling(kernel, target);
  Tiling t{.lanes = cuda_lanes(kernel, target)};
  bool sums = kernel.has(Code::reduce_column);
  // The kernel that adds up the parts of a few columns only waits, so it spreads them thin.
  while (sums && !may_split && t.lanes > 1 &&
         kernel.columns.hint() < int64_t{kFewestTotalsBlocks} * kTotalsAcross * t.lanes)
    t.lanes /= 2;
  if (t.lanes > 1 && !kernel.scatters() && column_walk(kernel, t).registers() > kMostRegisters)
    t.lanes /= 2;
  Expr chunks = ceil_div(kernel.columns, t.lanes);
  if (!kernel.is_rowwise()) {
    tile_elements(t, kernel, chunks, may_split);
  } else if (may_split && !kernel.has(Code::scan_row) &&
             splits_rows(kernel.rows, kernel.columns, target)) {
    tile_rows(t, kernel, chunks, true);
    t.split = Code::reduce_row;
    int64_t wanted =
        divide_up(4 * int64_t{target.processors}, std::max<int64_t>(kernel.rows.hint(), 1));
    t.grid_across = between(1, ceil_div(chunks, t.across * t.unroll), wanted);
  } else {
    tile_rows(t, kernel, chunks, false);
  }
  ColumnWalk walk = column_walk(kernel, t);
  bool keeps_coefficients = walk.coefficients >= 2 && walk.kept <= kMostKeptRegisters &&
                            walk.loaded <= kMostLoadedRegisters && kernel.rows.hint() >= 8 * t.down;
  if (!sums && !keeps_coefficients) {
    if (walk.loaded > kManyLoadedRegisters && !kernel.scatters())
      t.down = static_cast<int>(divide_up(t.down, 2));
    t.grid_down = between(1, ceil_div(kernel.rows, t.down), kTallestGrid);
    return t;
  }
  plan_wave(t, kernel, walk, !may_split);
  int64_t wave = int64_t{target.processors} * t.blocks_per_processor / t.grid_across.hint();
  int fewest_rows = !sums ? t.depth : kernel.is_rowwise() ? 2 : 8;
  Expr parts = between(1, ceil_div(kernel.rows, t.down * fewest_rows), wave);
  if (!sums) {
    t.grid_down = parts;
    return t;
  }
  if (may_split && parts != 1) {
    t.split = Code::reduce_column;
    t.grid_down = parts;
  }
  return t;
}

/// Whether each position that a scatter writes is only ever reached from one column.
bool keeps_columns_apart(const Kernel& kernel) {
  return std::all_of(kernel.code.begin(), kernel.code.end(), [&](const Instruction& i) {
    return !i.scattered || kernel.code[i.operands[0]].expr % kernel.columns == kernel.column();
  });
}

Tiling cpu_tiling(const Kernel& kernel, const Target& target, bool may_split) {
  constexpr int64_t kGrain = 16384; // Elements that are worth a task.
  constexpr int64_t kMostTasks = 256;
  Tiling t{.lanes = power_of_two(kernel.columns.constant().value_or(kUnbounded), 1,
                                 target.vector_bytes / 4)};
  // The grid does not depend on the number of threads, so neither do the results.
  Expr tasks = between(1, kernel.rows * kernel.columns / kGrain, kMostTasks);
  if (kernel.scatters()) {
    for (const Operation& access : element_accesses(kernel, t.lanes)) {
      if (access.scattered && !access.has_adjacent_lanes()) t.lanes = 1;
    }
    if (keeps_columns_apart(kernel)) t.grid_across = between(1, kernel.columns / 128, tasks);
  } else if (kernel.has(Code::scan_column)) {
    t.grid_across =
        max(ceil_div(kernel.columns, kWidestColumnTile), between(1, kernel.columns / 256, tasks));
  } else if (kernel.has(Code::reduce_column)) {
    if (!kernel.is_rowwise()) t.grid_across = max(ceil_div(kernel.columns, kWidestColumnTile), 1);
    Expr parts = between(1, kernel.rows / 64, tasks);
    if (may_split && parts != 1) {
      t.split = Code::reduce_column;
      t.grid_down = parts;
    }
  } else {
    t.grid_down = between(1, kernel.rows, tasks);
    if (may_split && kernel.has(Code::reduce_row) && !kernel.has(Code::scan_row) &&
        splits_rows(kernel.rows, kernel.columns, target)) {
      t.split = Code::reduce_row;
    }
    if (t.split || !kernel.is_rowwise())
      t.grid_across = between(1, kernel.columns / kGrain, kMostTasks);
  }
  return t;
}

} // namespace

Tiling walk_of_tile(const Kernel& kernel, int width) {
  int lanes = 8;
  for (; lanes > 1; lanes /= 2) {
    std::vector<Operation> accesses = element_accesses(kernel, lanes);
    auto is_wide = [&](const Operation& access) {
      return access.access == Access::aligned && lanes * size_of(access.dtype) <= 16;
    };
    if (width % lanes == 0 && std::ranges::any_of(accesses, is_wide)) break;
  }
  return {
      .lanes = lanes, .across = width / lanes, .down = kBlock / (width / lanes), .loops = false};
}

bool splits_rows(Expr rows, Expr columns, const Target& target) {
  return columns.hint() > (target.cuda ? 2 : 4) * kLongestResidentRow &&
         rows.hint() < (target.cuda ? 2 * target.processors : 16);
}

Tiling choose_tiling(const Kernel& kernel, const Target& target, bool may_split) {
  return target.cuda ? cuda_tiling(kernel, target, may_split)
                     : cpu_tiling(kernel, target, may_split);
}

} // namespace hotpass
