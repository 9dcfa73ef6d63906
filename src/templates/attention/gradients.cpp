#include "templates/attention/gradients.h"

#include "passes/placement.h"

namespace hotpass {
namespace {

/// The share of a value that comes from one score's gradient.
struct Share {
  Tensor amount;        ///< With the sizes of the scores.
  Shape at;             ///< The element that it goes into.
  bool is_whole = true; ///< False if the value has other summands, such as another layer's.
};

class GradientFollower {
public:
  GradientFollower(Tensor d_modified, const AttentionInputs& inputs, ScoreFunction& function,
                   const PerValue<std::vector<Node*>>& users)
      : start_(d_modified), inputs_(inputs), function_(function), users_(users) {}

  ScoreGradients run() {
    pass_on(start_.value(), {start_, coordinates(function_.sizes)});
    while (!pending_.empty())
      result_.escapes |= !visit(*pending_.extract(pending_.begin()).mapped());
    if (result_.escapes) result_.sums.clear();
    return result_;
  }

private:
  void pass_on(const Value* value, Share term) {
    terms_.emplace(value, std::move(term));
    for (const Node* user : users_[value]) {
      if (user->results.empty()) {
        result_.escapes = true;
      } else {
        pending_.emplace(user->results[0].id, user);
      }
    }
  }

  const Share* term_of(const Value* value) const {
    auto found = terms_.find(value);
    return found == terms_.end() ? nullptr : &found->second;
  }

  /// Whether `value` can be computed before the kernel runs.
  bool is_ready(const Value* value) const {
    if (value->id < start_.value()->node->results[0].id) return true;
    if (auto found = is_ready_.find(value); found != is_ready_.end()) return found->second;
    return is_ready_[value] =
               !is_statement(value->node->op) &&
               std::ranges::all_of(value->node->operands, [&](Value* v) { return is_ready(v); });
  }

  /// The element of `value` that meets each score's term.
  Tensor beside(Value* value, const Share& term) const {
    return function_.lifter.lift(start_.with(value).view(function_.sizes, term.at));
  }

  bool visit(const Node& node) {
    switch (node.op) {
    case Op::view: return visit_view(node);
    case Op::pointwise: return visit_pointwise(node);
    case Op::reduce: return visit_reduce(node);
    case Op::scatter: return visit_scatter(node);
    case Op::dense_scores_backward: return visit_scores_backward(node);
    default: return false;
    }
  }

  /// Follows a view that only rearranges the elements.
  bool visit_view(const Node& node) {
    const Type& source = node.operands[0]->type;
    const Shape strides = dense_strides(source.sizes);
    const Window window{node.operands[0], node.arguments[0].shape(), node.arguments[1].as<Expr>()};
    Share term = *term_of(window.source);
    // One that restores the order of the scores has no strides if it merges axes into the heads.
    if (node.type().sizes == function_.sizes && window.map == term.at && window.valid == 1 &&
        source.numel() == node.type().numel()) {
      term.at = coordinates(function_.sizes);
      pass_on(&node.results[0], std::move(term));
      return true;
    }
    const auto type = as_strided(window, node.type(), strides);
    if (!type || type->offset != 0 || !is_dense(*type) || type->numel() != source.numel())
      return false;
    term.at = unflatten(dot(term.at, strides), type->sizes, order_of(*type));
    pass_on(&node.results[0], std::move(term));
    return true;
  }

  bool visit_pointwise(const Node& node) {
    std::optional<Share> result;
    for (const Value* operand : node.operands) {
      const Share* term = term_of(operand);
      if (term == nullptr) continue;
      if (result && result->at != term->at) return false;
      result = Share{{}, term->at, term->is_whole && (!result || result->is_whole)};
    }
    if (!result || widened(node.type().dtype) != start_.dtype()) return false;
    result->amount = linear(node, *result);
    if (result->amount) pass_on(&node.results[0], *result);
    return static_cast<bool>(result->amount);
  }

  /// Null if the node is not linear in its terms.
  Tensor linear(const Node& node, Share& result) const {
    const auto& x = node.operands;
    auto amount = [&](size_t k) { return term_of(x[k]) ? term_of(x[k])->amount : Tensor(); };
    auto is_factor = [&](size_t k) { return !amount(k) && is_ready(x[k]); };
    auto times = [&]() -> Tensor {
      const size_t k = amount(0) ? 0 : 1;
      return amount(k) && is_factor(1 - k) ? amount(k) * beside(x[1 - k], result) : Tensor();
    };
    switch (node.math) {
    case Math::convert: return amount(0);
    case Math::neg: return -amount(0);
    case Math::mul: return times();
    case Math::div: return is_factor(1) ? amount(0) / beside(x[1], result) : Tensor();
    case Math::sub: return amount(0) && amount(1) ? amount(0) - amount(1) : Tensor();
    case Math::fma: return times() && amount(2) ? times() + amount(2) : Tensor();
    case Math::add:
      if (amount(0) && amount(1)) return amount(0) + amount(1);
      result.is_whole &= is_constant(x[amount(0) ? 1 : 0], 0);
      return amount(amount(0) ? 0 : 1);
    case Math::where: {
      if (!is_factor(0) || !(amount(1) || is_constant(x[1], 0)) ||
          !(amount(2) || is_constant(x[2], 0)))
        return {};
      const Tensor condition = beside(x[0], result);
      // Where the mask hides a score, its gradient is zero anyway.
      for (const Condition& mask : function_.conditions) {
        const Tensor kept = amount(mask.is_positive ? 1 : 2);
        if (kept && opened(mask.value).value() == opened(condition).value()) return kept;
      }
      auto branch = [&](size_t k) { return amount(k) ? Operand(amount(k)) : Operand(0.0); };
      return where(condition, branch(1), branch(2));
    }
    default: return {};
    }
  }

  bool visit_reduce(const Node& node) {
    if (node.math != Math::add) return false;
    Share term = *term_of(node.operands[0]);
    for (Expr axis : node.arguments[0].shape()) term.at[axis.hint()] = 0;
    const Value* total = &node.results[0];
    const Tensor position = start_.formula(dot(term.at, dense_strides(total->type.sizes)));
    if (inputs_.is_flex && varies_with_both(position) && is_summed_further(total)) {
      pass_on(total, std::move(term));
    } else {
      result_.sums.push_back({total, term.amount, position});
    }
    return true;
  }

  bool is_summed_further(const Value* value) const {
    while (users_[value].size() == 1) {
      const Node& user = *users_[value][0];
      if (user.op != Op::view && user.op != Op::pointwise)
        return user.op == Op::reduce || user.op == Op::scatter;
      value = &user.results[0];
    }
    return false;
  }

  /// Many scores go to one element of a table, and atomic additions to it wait for each other. So
  /// outside flex attention, a table's gradient is made from that of the matrix that it fills.
  bool visit_scatter(const Node& node) {
    const Share* term = term_of(node.operands[1]);
    if (!inputs_.is_flex || node.math != Math::add || term == nullptr ||
        !is_constant(node.operands[0], 0)) {
      return false;
    }
    const Shape extents = node.arguments[1].shape();
    Shape variables = term->at, map = node.arguments[0].shape();
    std::vector<Value*> indices;
    for (size_t k = 0; k < extents.size(); ++k) {
      Value* index = node.operands[2 + k];
      if (!is_ready(index)) return false;
      variables.push_back(Expr::variable(start_.rank() + static_cast<int>(k), extents[k]));
      indices.push_back(beside(index, *term).value());
    }
    Substitution substitute(variables);
    for (Expr& e : map) e = substitute(e);
    Builder& out = start_.builder();
    const Shape& sizes = node.type().sizes;
    Value* positions = out.index(dot(coordinates(sizes), dense_strides(sizes)), DType::i64, sizes,
                                 start_.device());
    const Tensor position(out, out.gather(positions, function_.sizes, map, indices, extents));
    result_.sums.push_back({&node.results[0], term->amount, position});
    return true;
  }

  bool visit_scores_backward(const Node& node) {
    const Share* term = term_of(node.value(0));
    if (term == nullptr || !term->is_whole || term->at != coordinates(function_.sizes) ||
        node.value(1) != inputs_.q.value() || node.value(2) != inputs_.k.value() ||
        result_.scores_backward != nullptr) {
      return false;
    }
    result_.scores_backward = &node;
    result_.d_scores = term->amount;
    return true;
  }

  Tensor start_;
  const AttentionInputs& inputs_;
  ScoreFunction& function_;
  const PerValue<std::vector<Node*>>& users_;
  std::unordered_map<const Value*, Share> terms_;
  std::map<int, const Node*> pending_; ///< In the graph's order.
  mutable std::unordered_map<const Value*, bool> is_ready_;
  ScoreGradients result_;
};

} // namespace

ScoreGradients follow_gradients(Tensor d_modified, const AttentionInputs& inputs,
                                ScoreFunction& function,
                                const PerValue<std::vector<Node*>>& users) {
  return GradientFollower(d_modified, inputs, function, users).run();
}

} // namespace hotpass
