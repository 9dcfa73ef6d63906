#pragma once

#include "templates/attention/scores.h"

namespace hotpass {

/// A key is visible only where `value`, which has the sizes of the scores, equals `is_positive`.
struct Condition {
  Tensor value;
  bool is_positive = true;
};

/// Where all conditions hold. Null if there are none.
Tensor all_of(std::span<const Condition> conditions);

/// A mask as a conjunction of the conditions that kernels have built in, and a rest.
struct MaskStructure {
  std::optional<Expr> lookback;  ///< query - key <= lookback.
  std::optional<Expr> lookahead; ///< key - query <= lookahead. Zero is a causal mask.
  Tensor keys;                   ///< [batch, key] bools, or null.
  Tensor documents; ///< [batch, position] ids that never fall, or null: query's == key's.
  Tensor rest;      ///< With the sizes of the scores, or null.

  /// Whether each query is known to see a key.
  bool is_never_empty(const Shape& scores) const;
};

MaskStructure analyze_mask(std::span<const Condition> conditions, const Shape& scores);

/// For each position, where its document starts and where it ends, as i32.
std::pair<Tensor, Tensor> document_bounds(Tensor documents);

/// The `TileClass` of each square of `mask`. Batch and head have size 1 if they make no difference.
Tensor tile_classes(Tensor mask);

/// Where each score is visible, by `classes` and by `mask`, which may be null.
Tensor apply_classes(Tensor classes, Tensor mask, const Shape& scores);

} // namespace hotpass
