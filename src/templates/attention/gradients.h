#pragma once

#include "templates/attention/score_function.h"

namespace hotpass {

/// What the graph does with `d_modified`, the gradient of the softmax's input, as work that the
/// kernel can do on each element while it has that in a register. For a learned bias:
///
///     %d = dense_attention_backward(...)     d_scores: mul(%d, 0.125)
///     %e = mul(%d, 0.125)               =>   sums:     %d, at the position (head, query, key)
///     dense_scores_backward(%e, %q, %k)                 of %b
///     %b = reduce.add(%d, [0])
///
/// Only linear functions qualify, since the kernel skips the scores whose gradient is zero.
struct ScoreGradients {
  /// Each score adds `term` to the element at `position` of the result of a reduce or a scatter.
  struct Sum {
    const Value* total;
    Tensor term, position;
  };

  const Node* scores_backward = nullptr; ///< The `dense_scores_backward` that the kernel replaces.
  Tensor d_scores;                       ///< Its operand.
  std::vector<Sum> sums;
  /// Whether something else reads `d_modified`. It must then be stored, and there are no `sums`.
  bool escapes = false;
};

ScoreGradients follow_gradients(Tensor d_modified, const AttentionInputs& inputs,
                                ScoreFunction& function, const PerValue<std::vector<Node*>>& users);

} // namespace hotpass
