#pragma once

#include "kernel/kernel.h"

// A kernel that writes along its rows and reads down its columns would use a few bytes of each
// sector that it loads. On a GPU, a block first copies a tile of those inputs to shared memory,
// with its threads running down the columns, and then reads the tile in their place.
namespace hotpass {

/// The loads that are worth a tile. None if the kernel has a reduction or a scatter, or is small.
std::vector<Id> transposed_loads(const Kernel& kernel);

struct TileShape {
  int rows, columns;
};

struct StagedKernel {
  /// Fills the tiles. Its rows are the original's columns, and the reverse.
  Kernel staging;
  /// The original, reading from the tiles.
  Kernel main;
  struct Tile {
    DType dtype;
    int elements;
  };
  std::vector<Tile> tiles; ///< They are the buffers from `first_buffer` on.
};

StagedKernel stage_transposed_loads(const Kernel& kernel, TileShape shape, int first_buffer);

/// The most elements of a tile.
constexpr int kTileElements = 4096;

} // namespace hotpass
