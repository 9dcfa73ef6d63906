#pragma once

#include "ir/rewriter.h"
#include "ops/tensor.h"
#include "passes/loss_head.h"

// For rewrites that compute a loss head for some of its rows at a time.
namespace hotpass {

/// `x`, a value with this layout, as a matrix that has a row for each of the head's. Rows that it
/// lacks are zero, or a copy of the others if those are all the same.
Tensor as_head_matrix(const LossHead& head, const RowLayout& layout, Tensor x);

/// Computes the members of a head for a choice of its rows, each as a matrix.
class HeadRows {
public:
  /// Takes those rows from a matrix that has them all.
  using Choose = std::function<Tensor(Tensor)>;

  enum class Mode : uint8_t {
    plain,
    recomputed, ///< Backward computes the wide members again, so that they are not saved.
    ahead,      ///< Forward computes backward's results too, for a seed of 1.
  };

  HeadRows(Rewriter& out, const LossHead& head, Expr count, Choose choose, Mode mode)
      : out_(out), head_(head), count_(count), choose_(std::move(choose)), mode_(mode) {}

  /// These rows of a result. For one that `sums_rows`, their share plus `so_far`, which may be
  /// null.
  Tensor piece(const LossHead::Result& result, Tensor so_far);

private:
  bool is_ahead(const Value* value) const;
  void continue_from(const Node& node, bool is_wide);
  Tensor whole(const Value* value);
  Tensor chosen(Tensor matrix) const;
  Tensor rows_of(const Value* value, const RowLayout& layout);
  Tensor compute(const Node& node, const RowLayout& layout);
  Tensor through(const Node& node, const RowLayout& layout);
  Tensor multiply(const LossHead::Result& result, Tensor source, Tensor so_far);

  Rewriter& out_;
  const LossHead& head_;
  Expr count_;
  Choose choose_;
  Mode mode_;
  std::unordered_multimap<const Value*, std::pair<RowLayout, Tensor>> known_;
  std::unordered_map<const Value*, Tensor> seeded_;
};

/// Replaces the results of heads in the course of a `rewrite`.
class HeadRewriter {
public:
  /// Computes what it can before `heads[number].starts[sweep]`. By the end of a result's sweep,
  /// its entry of `joined` must hold all of its pieces.
  using Sweep =
      std::function<void(Rewriter&, size_t number, size_t sweep, std::span<Tensor> joined)>;

  HeadRewriter(const Graph& graph, std::span<const LossHead> heads, Sweep sweep);

  /// Whether it has dealt with the node. It must see all of them.
  bool visit(Rewriter& out, const Node& node);

private:
  std::span<const LossHead> heads_;
  Sweep sweep_;
  PerValue<std::vector<Node*>> users_;
  std::vector<std::vector<Tensor>> joined_;
  NodeSet taken_;
};

} // namespace hotpass
