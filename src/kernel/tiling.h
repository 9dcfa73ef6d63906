#pragma once

#include "ir/target.h"
#include "kernel/transpose.h"

namespace hotpass {

/// How a kernel's domain is shared out. A grid of blocks covers it; on a CPU a block is one task.
/// Within a CUDA block, `down` rows are walked at once, each by `across` threads, and a thread
/// takes `unroll` chunks of `lanes` adjacent elements at a time.
///
/// Every tiling is right for all sizes. Only its speed depends on the hints that it was chosen by.
struct Tiling {
  int lanes = 1;
  int unroll = 1;
  int across = 1;
  int down = 1;
  int depth =
      1; ///< The rows that a thread loads before it computes any. If above 1, `unroll` is 1.
  /// Whether a thread loops along the row. If not, its chunks stay in registers from one reduction
  /// to the next.
  bool loops = true;
  int blocks_per_processor = 0; ///< That the grid counts on; 0 if it does not matter.
  Expr grid_across = 1;
  Expr grid_down = 1;
  /// The reductions that span several blocks, and so must be split.
  std::optional<Code> split;
  /// If set, a flat block covers one such tile at a time, which passes through shared memory.
  std::optional<TileShape> tile;

  Expr parts() const { return split == Code::reduce_row ? grid_across : grid_down; }
};

/// With `may_split` false, each reduction stays within one block.
Tiling choose_tiling(const Kernel& kernel, const Target& target, bool may_split = true);

/// How such a block walks a tile in which the rows of `kernel` have `width` elements.
Tiling walk_of_tile(const Kernel& kernel, int width);

/// The longest row whose kernel may reduce both rows and columns: the sums for all its columns must
/// fit in one block.
constexpr int64_t kLongestResidentRow = 8192;

/// The most columns that one task on a CPU keeps sums for, if it need not walk whole rows.
constexpr int64_t kWidestColumnTile = 2048;

/// Whether row reductions over this domain have too few rows to keep a device busy, and are split.
bool splits_rows(Expr rows, Expr columns, const Target& target);

} // namespace hotpass
