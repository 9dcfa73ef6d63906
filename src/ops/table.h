#pragma once

#include "ops/call.h"

namespace hotpass {

/// One tensor for each result of a call; a null one for a result that is absent.
struct Results : std::vector<Tensor> {
  using vector::vector;
  // NOLINTBEGIN(google-explicit-constructor): a rule returns whichever is at hand.
  Results(Tensor only) : vector{only} {}
  Results(std::vector<Tensor> all) : vector(std::move(all)) {}
  // NOLINTEND(google-explicit-constructor)
};

/// Writes a torch operator over primitives. Each result is then converted to the dtype that eager
/// gives it. It is reshaped to eager's sizes if it has more axes, as after a reduction, and else
/// broadcast to them.
using Decomposition = std::function<Results(const Call&)>;

struct Rule {
  Decomposition decompose;
  bool is_view = false; ///< Eager's results share the memory of the first argument.
};

class OperatorTable {
public:
  /// `names` are ATen operators, separated by spaces. "add" stands for every overload of that
  /// name, and "add.Tensor" for one, which takes precedence.
  void add(std::string_view names, const Decomposition& decompose) { insert(names, {decompose}); }
  /// Also adds each one's copying variant, such as "slice_copy.Tensor" for "slice.Tensor".
  void add_view(std::string_view names, const Decomposition& decompose);

  /// The rule for an operator such as "aten.add.Tensor", or null.
  const Rule* find(std::string_view name) const;
  size_t size() const { return rules_.size(); }

private:
  void insert(std::string_view names, const Rule& rule, std::string_view suffix = {});
  std::map<std::string, Rule, std::less<>> rules_;
};

const OperatorTable& operators();

/// Applies `rule` and fits its results to the call's types. Throws an `Error` if it refuses.
Results decompose(const Rule& rule, const Call& call);

// The table's parts, one to a file.
void add_pointwise(OperatorTable& table);
void add_activations(OperatorTable& table);
void add_creation(OperatorTable& table);
void add_views(OperatorTable& table);
void add_assembly(OperatorTable& table);
void add_indexing(OperatorTable& table);
void add_windows(OperatorTable& table);
void add_reductions(OperatorTable& table);
void add_normalization(OperatorTable& table);
void add_image_norms(OperatorTable& table);
void add_convolution(OperatorTable& table);
void add_resizing(OperatorTable& table);
void add_random(OperatorTable& table);
void add_losses(OperatorTable& table);
void add_lists(OperatorTable& table);
void add_experts(OperatorTable& table);
void add_matmul(OperatorTable& table);
void add_float8(OperatorTable& table);
void add_attention(OperatorTable& table);

} // namespace hotpass
