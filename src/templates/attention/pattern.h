#pragma once

#include "templates/attention/arrangement.h"

namespace hotpass {

/// The calls that make up an attention that is written out:
///
///     scores = bmm(q, k)                       d_weights = bmm(gradient, v^T)
///     logits = f(scores)                       d_logits = softmax_backward(d_weights)
///     weights = dropout(softmax(logits))       d_scores = f'(d_logits)
///     output = bmm(weights, v)                 d_q, d_k, d_v = bmm(...)
///
/// Views may lie between any two of them, and either matmul may be transposed as a whole. With
/// sinks, the softmax takes the logits and one more column, which is then cut off again.
struct AttentionPattern {
  const Node* scores = nullptr; ///< A `bmm`, or a `baddbmm`, whose scaling and bias belong to `f`.
  const Value *queries = nullptr, *keys = nullptr, *values = nullptr; ///< As the matmuls take them.
  const Value* logits = nullptr;
  const Value* sinks = nullptr;
  /// A mask that is filled in before the softmax, and again with zeros after it.
  const Value* hidden = nullptr;
  const Node* dropout = nullptr;
  const Node* output = nullptr;

  Arrangement of_scores, of_weights;
  HeadAxes axes;
  bool drops_in_order = false; ///< Whether dropout's elements are in the order of `axes`.

  // Those that backward does not have are null.
  const Value* gradient = nullptr; ///< Of the output.
  const Node *d_logits = nullptr, *d_sinks = nullptr;
  const Value* d_scores = nullptr;
  const Node *d_q = nullptr, *d_k = nullptr, *d_v = nullptr;
};

/// The attention whose second matmul is `output`, unless its scores or weights have other readers.
std::optional<AttentionPattern> match_attention(const Node& output,
                                                const PerValue<std::vector<Node*>>& users);

} // namespace hotpass
