#pragma once

#include "ops/tensor.h"

// Reading expressions that have the sizes of attention's scores, [batch, head, query, key].

namespace hotpass {

enum ScoreAxis : uint8_t { kBatchAxis, kHeadAxis, kQueryAxis, kKeyAxis };

/// If `x` is a view of a pointwise node, that node on views of its operands. Else `x`.
Tensor opened(Tensor x);

/// Operand `k` of the node that gives `x`.
inline Tensor operand_of(Tensor x, size_t k) { return x.with(x.value()->node->operands[k]); }

/// A tensor's one value, if it is a constant.
std::optional<double> number_of(Tensor x);

/// False only if `x` is known to be the same all along `axis`.
bool varies_along(Tensor x, int axis);

inline bool varies_with_both(Tensor x) {
  return varies_along(x, kQueryAxis) && varies_along(x, kKeyAxis);
}

/// `x`, with size 1 along each axis that it does not vary along.
Tensor compacted(Tensor x);

/// The factor, if `x` is a constant multiple of `unit`.
std::optional<double> multiple_of(Tensor x, Tensor unit);

/// Rewrites functions of the scores as pointwise nodes in float32, straight on the scores: views
/// are pushed below them, and roundings to 16 bits are dropped, as kernels never round a score.
class ScoreLifter {
public:
  /// `scores` are the dot products of queries and keys.
  explicit ScoreLifter(Tensor scores) : narrow_(scores), scores_(scores.widen()) {}

  Tensor scores() const { return scores_; }
  /// What does not depend on the scores is only widened.
  Tensor lift(Tensor x);
  bool depends(const Value* value);
  /// False once `lift` has met a value that depends on scores other than its own. A kernel can
  /// only read that from memory.
  bool is_elementwise() const { return is_elementwise_; }

private:
  Tensor rebuild(Tensor x);

  Tensor narrow_, scores_;
  std::unordered_map<const Value*, bool> depends_;
  std::unordered_map<const Value*, Tensor> lifted_;
  bool is_elementwise_ = true;
};

} // namespace hotpass
