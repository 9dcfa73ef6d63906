// What the host passes to a grouped GEMM. Both sides include this file.

namespace grouped {

using namespace hopper;

/// A block computes a tile of the result at a time, and a iteration adds this many terms to it.
constexpr int kTileRows = 128, kTileColumns = 256, kTileK = 64;
constexpr int kMostGroups = 1024;
constexpr int kMostAccesses = 12;

/// A matrix of 16-bit values, or a batch of them. It is loaded through `map` unless it is gathered.
struct Factor {
  TensorMap map;
  const int* index; ///< For each row of the groups, its row of `data`.
  const char* data;
  unsigned row_bytes, rows;
};

struct Access {
  char* data;
  unsigned row_bytes;
};

struct Parameters {
  Factor a, b;
  const int* ends;
  int groups;
  int rows;      ///< That the groups share out.
  int a_columns; ///< The terms of each sum or, in a weight-gradient GEMM, the rows of each result.
  int width;     ///< Of one part of the result.
  unsigned* tile_counter; ///< Of a weight-gradient GEMM: counts the tiles that blocks have taken,
                          ///< from zero.
  Access accesses[kMostAccesses];
};

} // namespace grouped
