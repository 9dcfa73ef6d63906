#pragma once

#include "ops/call.h"

namespace hotpass {

struct AttentionInputs {
  Tensor q, k, v; ///< [batch, head, position, feature].
  Tensor mask;    ///< Bool or additive; or null.
  double dropout = 0;
  bool causal = false;
  double scale = 1;
  /// If these are given, the softmax takes `modified` in place of the scaled scores. It is a
  /// function of `scores`, which are the dot products of queries and keys.
  Tensor scores, modified;
  Tensor classes, sinks; ///< Or null.
  bool is_flex = false; ///< Whether the program counts on nothing of the scores' size being stored.
};

/// Adds a `dense_attention` node. It needs `stream` if it has dropout.
Node& dense_attention(Builder& out, const AttentionInputs& inputs, RandomStream stream = {});
/// Adds the `dense_attention_backward` of such a node. `d_lse` may be null.
Node& dense_attention_backward(Builder& out, Node& forward, Tensor gradient, Tensor d_lse = {});
/// Adds the node that takes the gradient of `scores` on to `q` and `k`.
Node& dense_scores_backward(Tensor d_scores, Tensor q, Tensor k);

/// `a @ b` for each head.
Tensor matmul_heads(Tensor a, Tensor b);

/// A result of attention, laid out [batch, position, head, feature] like the projections around it.
Type heads_type(const Type& like);
/// The same for our kernels, which take any strides: with the position before the batch, if it is
/// so in `like`.
Type heads_type(const Value* like, Expr width);
inline Type heads_type(const Value* like) { return heads_type(like, like->type.sizes[3]); }

} // namespace hotpass
