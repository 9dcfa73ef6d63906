// What the host passes to a GEMM. Both sides include this file.

namespace gemm {

using namespace hopper;

/// A block computes a tile of the result at a time, and an iteration adds this many terms to it.
constexpr int kTileRows = 128, kTileK = 64;
constexpr int kMostGroups = 1024;
constexpr int kMostWords = 24;
/// A lane runs the epilogue on this many adjacent columns at once.
constexpr int kRun = 8;

/// A matrix of 16-bit values, or a batch of them. It is loaded through `map` unless it is gathered.
struct Factor {
  TensorMap map;
  const int* index; ///< For each row of the groups, its row of `data`.
  const char* data;
  unsigned row_bytes, rows;
};

/// The groups share out either the rows or, in a weight-gradient GEMM, the terms.
struct Parameters {
  Factor a, b;
  const char* bias;
  const float *a_scale, *b_scale; ///< Of a dense GEMM in float8. They multiply the sums.
  const int* ends;
  int groups;
  int rows, terms;
  int width;         ///< The epilogue's columns: those of one part of the result.
  int part_distance; ///< From a column of the first part to its partner in the second.
  int whole_tiles, split_tiles, splits; ///< Of a dense GEMM. A cluster's tiles count as one.
  /// Start at zero. They count the tiles that blocks have taken of a grouped weight gradient, or
  /// the finished splits of each warp's share of a tile.
  unsigned* counters;
  float* partial_sums;
  unsigned long long words[kMostWords]; ///< The epilogue's buffers and sizes.
};

} // namespace gemm
