#pragma once

#include "ops/tensor.h"

namespace hotpass {

/// An attention mask as a conjunction of the conditions that kernels can use to skip work.
struct MaskStructure {
  bool causal = false;        ///< key <= query.
  std::optional<Expr> window; ///< query - key < window.
  Tensor keys;                ///< [batch, key] bools, or null.
  Tensor documents;           ///< [batch, position] ids that never fall, or null: query's == key's.
};

/// The structure of `mask`, broadcast to [batch, head, query, key], or nothing if a part of it is
/// of another kind. The mask is bool, or additive.
std::optional<MaskStructure> analyze_mask(Tensor mask, const Shape& scores);

} // namespace hotpass
