#pragma once

#include "kernel/kernel.h"

// A kernel that writes along its rows and reads down its columns would use a few bytes of each
// sector that it loads. On a GPU, a block first copies a tile of those inputs to shared memory,
// with its threads running down the columns, and then reads the tile in their place. The reverse
// serves a float8 store that runs down the columns: the kernel writes a tile, and the block then
// copies that out.
namespace hotpass {

/// The loads that are worth a tile. None if the kernel has a reduction or a scatter, or is small.
std::vector<Id> transposed_loads(const Kernel& kernel);

/// Likewise, the stores.
std::vector<Id> transposed_stores(const Kernel& kernel);

struct TileShape {
  int rows, columns;
};

struct StagedKernel {
  /// Copies to or from the tiles. Its rows are the original's columns, and the reverse.
  Kernel staging;
  /// The original, with the tiles in place of those buffers.
  Kernel main;
  bool stages_stores = false; ///< Then `main` runs first.
  struct Tile {
    DType dtype;
    int elements;
  };
  std::vector<Tile> tiles; ///< They are the buffers from `first_buffer` on.
};

/// Stages the transposed stores if there are any, and else the transposed loads.
StagedKernel stage_transposes(const Kernel& kernel, TileShape shape, int first_buffer);

/// The tile for stores. Each row of their destination gets a whole cache line from it.
constexpr TileShape kStoreTile{128, 64};

/// The most elements of a tile for loads.
constexpr int kTileElements = 4096;

} // namespace hotpass
