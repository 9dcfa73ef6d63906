#pragma once

#include "cpu/codegen.h"
#include "templates/attention/problem.h"

namespace hotpass::cpu {

/// A tile of scores stays in the L2 cache. Few rows waste little beside a causal mask's diagonal.
constexpr int64_t kTileRows = 72, kTileColumns = 512;
/// So that the rows of a tile do not share their sets of the cache.
constexpr int64_t kPitch = kTileColumns + 16;

/// A rectangle of one head's scores.
struct TileExtent {
  int64_t batch, head, first_query, first_key;
  int64_t rows, columns;
};

/// One of attention's hooks, compiled to run over a tile. Its inputs and results are tiles with
/// `kPitch` elements from row to row. A hidden score is minus infinity, and stays hidden.
class TileHook {
public:
  /// `mask_mod` gives the scores again, with more of them hidden. Adds what it needs to `kernels`.
  TileHook(const Kernel& hook, std::string_view name, bool is_backward,
           const AttentionVariant& variant, const Target& target, AttentionKernels& kernels);

  /// `tiles` are the scores, their gradients and then the results. Gives null unless it fails.
  const Failure* run(const AttentionProblem& problem, const TileExtent& extent,
                     std::span<void* const> tiles, Entry entry) const;

  size_t routine; ///< Its position among those of the kernels.

private:
  size_t first_scalar_;
  Shape sizes_;
  std::vector<Failure> failures_;
};

} // namespace hotpass::cpu
