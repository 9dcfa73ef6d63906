#pragma once

#include "ops/tensor.h"

// Hand-written attention may have its axes in any order, as `einsum("bqhd,bkhd->bqkh", q, k)` has.
// Here an axis is always one of the softmax's, and a position is an expression of its coordinates.

namespace hotpass {

/// The order in which a call that only permutes takes its operand's axes. Nothing for any other
/// call, or if no element changes its row-major position.
std::optional<Order> permutation_of(const Node& call);

/// The row-major position of an element in a call's result, from that in its operand.
Expr position_after(const Node& call, Expr position);
/// The other way round.
Expr position_before(const Node& call, Expr position);

/// How the [matrix, row, column] tensor of a `bmm` holds scores or weights. It lists the axes that
/// are flattened into each of its own, and leaves out those of size 1.
struct Arrangement {
  Order matrices;
  /// Where several heads share their keys, those heads are among these.
  Order queries;
  bool is_transposed = false; ///< Whether its rows are the keys.

  /// Nothing unless `position`, in a tensor of the sizes `flat`, is such an arrangement.
  static std::optional<Arrangement> find(Expr position, const Shape& flat, const Shape& sizes,
                                         int key_axis);
};

/// Converts the tensors of one attention to [batch, head, position, last], and their gradients
/// back.
class HeadAxes {
public:
  HeadAxes() = default;
  /// `weights` is how the matmul with the values takes them.
  HeadAxes(Shape sizes, int key_axis, const Arrangement& weights);

  /// Whether the same keys serve all queries of a head.
  bool suits(const Arrangement& arrangement) const;
  /// Of a score, in [batch, head, query, key].
  Expr position() const;

  /// For [matrix, query, last].
  Tensor by_queries(Tensor x, const Arrangement& arrangement) const;
  Tensor from_queries(Tensor heads, const Arrangement& arrangement) const;
  /// For [matrix, key, last]. Heads that share their keys get repeats, whose gradients are summed.
  Tensor by_keys(Tensor x, const Arrangement& arrangement) const;
  Tensor from_keys(Tensor heads, const Arrangement& arrangement) const;
  /// For a tensor with the softmax's axes.
  Tensor by_scores(Tensor x) const;
  Tensor from_scores(Tensor heads) const;

private:
  /// `x` has the axes `own`, flattened in any way, and then one more.
  Tensor to_heads(Tensor x, const Order& own, const Order& positions) const;
  /// With the axes `own` apart.
  Tensor from_heads(Tensor heads, const Order& own, const Order& positions) const;
  Expr count(const Order& axes) const { return product(pick(sizes_, axes)); }
  Order all_but_keys() const;

  Shape sizes_;
  int key_axis_ = 0;
  Order batch_, heads_;
  Order query_; ///< One axis, or none for a single query.
};

} // namespace hotpass
