#pragma once

#include "cuda/arch/sources.h"
#include "templates/attention/problem.h"

namespace hotpass::cuda {

#include "templates/attention/cuda/parameters.cuh"

/// Up to this width, a warp has registers for its rows of all three gradients.
constexpr int kWidestInOneWarp = 128;

/// The configuration of one main kernel. It keeps `rows` rows in shared memory, and walks their
/// columns `columns` at a time.
struct AttentionPass {
  bool has_wgmma;
  bool is_forward = false;
  bool by_keys = false; ///< Whether the rows are keys, and not queries.
  bool gives_q = false, gives_k = false, gives_v = false; ///< Which gradients.
  int rows = 128, columns = 64;
  int qk_stages = 2, value_stages = 2; ///< Buffers for the columns' tiles.
  int query_part_columns = 64; ///< By keys: of the part of a gradient of q that one matmul gives.
  int shared_bytes = 0;

  // With `wgmma`.
  int staging_panels = 2;
  int producer_registers = 24;
  bool keeps_queries = false;                       ///< In registers.
  bool follows_pass = false, precedes_pass = false; ///< Of the same backward.

  // With `mma.sync`.
  int strips = 1;                    ///< Of 16 rows of results, for each warp.
  int slices = 1;                    ///< Warps that share a row of results.
  int qk_slice = 0, value_slice = 0; ///< The columns of a slice, for results of either width.

  int threads() const { return has_wgmma ? hopper::kThreads : 2 * rows / strips * slices; }
  /// Of the scores that one warp computes.
  int strip_columns() const { return is_forward ? columns : columns * strips / slices; }
  /// Whether it can store the gradient of q where one block computes all of it.
  bool can_store_q() const { return !has_wgmma || columns == 128 || query_part_columns == 64; }
};

/// One pass for forward, and up to `flash::kMostPasses` for backward. Each fits the registers and
/// the shared memory of the target.
std::vector<AttentionPass> choose_passes(const AttentionVariant& variant, const Target& target);

} // namespace hotpass::cuda
