#include "templates/attention/scores.h"

namespace hotpass {
namespace {

bool varies_along(const Value* value, int axis, std::unordered_map<const Value*, bool>& known) {
  const Node& node = *value->node;
  if (value->type.sizes[axis] == 1 || node.op == Op::constant) return false;
  if (node.op == Op::index || node.op == Op::view) {
    bool uses = false;
    for_each_leaf(node.arguments,
                  [&](const Argument& a) { uses |= uses_variable(a.as<Expr>(), axis); });
    return uses;
  }
  if (node.op != Op::pointwise) return true;
  if (auto found = known.find(value); found != known.end()) return found->second;
  return known[value] = std::ranges::any_of(
             node.operands, [&](Value* operand) { return varies_along(operand, axis, known); });
}

} // namespace

Tensor opened(Tensor x) {
  const Window window = window_of(x.value());
  const Node& source = *window.source->node;
  if (window.source == x.value() || window.valid != 1 || source.op != Op::pointwise) return x;
  std::vector<Value*> operands;
  for (Value* operand : source.operands)
    operands.push_back(x.with(operand).view(x.sizes(), window.map).value());
  // It may fold to one of those views.
  return opened(x.with(x.builder().pointwise(source.math, operands, x.dtype())));
}

std::optional<double> number_of(Tensor x) {
  auto known = constant_of(x.value());
  return known ? std::optional(std::get<double>(convert(*known, DType::f64))) : std::nullopt;
}

bool varies_along(Tensor x, int axis) {
  std::unordered_map<const Value*, bool> known;
  return varies_along(x.value(), axis, known);
}

Tensor compacted(Tensor x) {
  Shape sizes = x.sizes();
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!varies_along(x, axis)) sizes[axis] = 1;
  }
  return x.view(sizes, coordinates(sizes));
}

std::optional<double> multiple_of(Tensor x, Tensor unit) {
  if (x.value() == unit.value()) return 1;
  const Node& node = *x.value()->node;
  const bool divides = is_math(node, Math::div);
  if (!divides && !is_math(node, Math::mul)) return std::nullopt;
  const size_t k = divides || number_of(operand_of(x, 1)) ? 1 : 0;
  const auto number = number_of(operand_of(x, k));
  const auto rest = number ? multiple_of(operand_of(x, 1 - k), unit) : std::nullopt;
  if (!rest) return std::nullopt;
  const double factor = divides ? *rest / *number : *rest * *number;
  return std::isfinite(factor) ? std::optional(factor) : std::nullopt;
}

bool ScoreLifter::depends(const Value* value) {
  const Value* root = window_of(narrow_.value()).source;
  if (value->id <= root->id || is_statement(value->node->op)) return value == root;
  if (auto found = depends_.find(value); found != depends_.end()) return found->second;
  return depends_[value] =
             std::ranges::any_of(value->node->operands, [&](Value* v) { return depends(v); });
}

Tensor ScoreLifter::lift(Tensor x) {
  if (x.value() == narrow_.value()) return scores_;
  if (!depends(x.value())) return x.widen();
  if (auto found = lifted_.find(x.value()); found != lifted_.end()) return found->second;
  const Tensor open = opened(x);
  return lifted_[x.value()] = open.value() != x.value() ? lift(open) : rebuild(x);
}

Tensor ScoreLifter::rebuild(Tensor x) {
  const Node& node = *x.value()->node;
  if (node.op != Op::pointwise) {
    is_elementwise_ = false;
    return x.widen();
  }
  std::vector<Value*> operands;
  for (Value* operand : node.operands) {
    const Tensor lifted = lift(x.with(operand));
    operands.push_back(
        (node.math == Math::bitcast ? lifted.to(operand->type.dtype) : lifted).value());
  }
  const DType dtype = node.math == Math::bitcast ? x.dtype() : widened(x.dtype());
  return x.with(x.builder().pointwise(node.math, operands, dtype)).widen();
}

} // namespace hotpass
