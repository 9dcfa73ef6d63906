#pragma once

#include "cuda/arch/sources.h"
#include "templates/gemm/parameters.h"
#include "templates/template.h"

namespace hotpass::cuda::gemm {

/// What is compiled in, besides the epilogue.
struct Configuration {
  DType element, result;
  /// Set for float8 factors, whose terms are always adjacent. The kernel moves each two as one
  /// 16-bit element, so that only `wgmma` knows of them.
  std::optional<Float8Factors> float8;
  bool is_grouped, is_grouped_weight_gradient;
  /// Whether the terms of a sum are adjacent in a factor's memory.
  bool terms_across_a, terms_across_b;
  bool gathers_a, gathers_b; ///< At most one, and `b` only for a weight gradient.
  bool has_bias;
  int parts;    ///< 1, or 2 if the epilogue takes two parts of a row together.
  int part_run; ///< How many adjacent columns of a panel belong to one part.
  int tile_columns = 256;
  int cluster = 1;     ///< Blocks that share a tile of `b`.
  bool splits = false; ///< Whether several blocks may share a tile's terms.

  int terms_in_element() const { return float8 ? 2 : 1; }
};

/// Fits the tiles to the sizes that the graph was traced with. Any choice is right for all sizes.
Configuration configure(const ClaimedNode& claimed, const Target& target);

/// The sizes of a dense GEMM in one run. `width` is that of one part.
struct Extent {
  int64_t rows, width, terms;
};

/// How a dense GEMM is shared out.
struct Sharing {
  int64_t whole_tiles; ///< A cluster's count as one.
  int64_t split_tiles; ///< The last ones, which are too few to go round.
  int splits;
  double cycles; ///< An estimate of its time.

  int64_t tasks() const { return whole_tiles + split_tiles * splits; }
};

Sharing share_out(const Configuration& configuration, const Extent& extent, int multiprocessors);

} // namespace hotpass::cuda::gemm
