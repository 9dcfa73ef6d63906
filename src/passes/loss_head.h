#pragma once

#include "passes/liveness.h"
#include "passes/row_layout.h"

namespace hotpass {

/// A wide matmul whose rows are only ever reduced, as logits are to a loss, with all that is
/// computed from it row by row. Any choice of its rows can be computed without the others.
///
/// Forward's results need one walk over the rows, the first *sweep*. Backward's need a second,
/// because they wait for tangents or for sums over all rows.
struct LossHead {
  /// A value each of whose rows depends on one row of the logits alone.
  struct Member {
    RowLayout layout;
    bool is_wide = false;      ///< It cannot be computed from the statistics.
    bool is_statistic = false; ///< A few numbers for each row, taken from a wide member.
    bool is_read_outside = false;
  };

  enum class Kind : uint8_t {
    statistic,
    total,        ///< A reduction along the rows and across them.
    row_matmul,   ///< `source @ other`, as for the input's gradient.
    column_sum,   ///< As for the bias's gradient.
    inner_matmul, ///< A matmul that sums over the rows, as for the weight's gradient.
  };

  /// What the rest of the graph gets from the wide members.
  struct Result {
    const Node* node;
    Kind kind;
    const Value* source; ///< The member that it reads, or that it is.
    size_t sweep = 0;

    bool sums_rows() const { return kind == Kind::column_sum || kind == Kind::inner_matmul; }
  };

  /// More than one if they meet in one loss, as a student's and a teacher's do.
  std::vector<const Node*> logits;
  std::unordered_map<const Node*, Member> members;
  std::vector<Result> results;
  /// The nodes before which each sweep can run. The second is null if it has no results.
  std::array<const Node*, 2> starts{};
  /// The nodes that the first sweep cannot have.
  NodeSet late;
  /// Null, or a late scalar to which all results of the second sweep are proportional, and which is
  /// all that they wait for. Usually it is the loss's tangent.
  const Value* seed = nullptr;

  Expr rows() const { return logits[0]->type().sizes[0]; }
  const Member* member(const Value* value) const;
};

/// The window of a `view` or a `gather`.
Window window_of_node(const Node& node);

/// The heads among forward's matmuls for which `is_wanted` holds. No node is in two of them.
std::vector<LossHead> find_loss_heads(const Graph& graph,
                                      const std::function<bool(const Node&)>& is_wanted);

} // namespace hotpass
