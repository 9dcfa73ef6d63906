#pragma once

#include "templates/attention/cpu/tile_hooks.h"

namespace hotpass::cpu {

/// Dropout's mask for one tile. It is the mask that dropout would draw for all the weights in
/// memory, so an eager rerun of the graph can repeat it.
class TileDropout {
public:
  TileDropout(const AttentionProblem& problem, const TileExtent& extent)
      : problem_(problem), extent_(extent) {}

  /// Multiplies each value of a row by zero, or by the inverse of the probability of keeping it.
  /// The rows must come in order.
  void apply(float* values, int64_t row);

  static constexpr int kWords = 4;    ///< That Philox gives for one counter.
  static constexpr int kCounters = 8; ///< That are drawn for at once.

private:
  const AttentionProblem& problem_;
  TileExtent extent_;
  int64_t begin_ = 0, end_ = 0; ///< The positions, among all the weights, of `factors_`.
  float factors_[kTileColumns + kWords * kCounters];
};

} // namespace hotpass::cpu
