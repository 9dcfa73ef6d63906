#include "passes/unused_checks.h"

#include <ranges>

#include "ir/rewriter.h"
#include "ops/tensor.h"
#include "passes/liveness.h"
#include "passes/placement.h"
#include "passes/storage.h"

namespace hotpass {
namespace {

/// Whether a view has every element of its source, as a reshape, a permutation, a broadcast or a
/// padding has. False means "not known".
bool shows_all(Value* view) {
  Window window = window_of(view);
  const Type& source = window.source->type;
  if (auto type = as_strided(window, view->type, dense_strides(source.sizes))) {
    for (int k = 0; k < type->rank(); ++k) {
      if (type->strides[k] == 0) type->sizes[k] = 1;
    }
    return type->offset == 0 && is_dense(*type) && type->numel() == source.numel();
  }
  // If the view only reorders and shifts the axes, each element of the source is found here:
  Shape at(view->type.rank(), 0);
  Substitution at_origin(at);
  for (int k = 0; k < source.rank(); ++k) {
    Expr shift = at_origin(window.map[k]);
    const Atom* axis = (window.map[k] - shift).atom();
    if (axis == nullptr || axis->kind != Atom::variable) continue;
    at[axis->id] = coordinates(source.sizes)[k] - shift;
    if (!proves_within(at[axis->id], view->type.sizes[axis->id])) return false;
  }
  Substitution there(at);
  for (Expr& e : window.map) e = there(e);
  return there(window.valid) == 1 && window.map == coordinates(source.sizes);
}

/// How much of a value the kernels of forward compute.
enum class Computed : uint8_t { nothing, part, all };

/// Views are only examined where it matters: between a check and the next buffer.
PerValue<Computed> find_computed(const Graph& graph, const PerValue<bool>& follows_check) {
  PerValue<Computed> computed(graph);
  for (const auto& node : std::views::reverse(graph.nodes())) {
    Computed own = node->has_effect() || node->op == Op::finish ? Computed::all : Computed::nothing;
    for (const Value& result : node->results) own = std::max(own, computed[&result]);
    if (own == Computed::nothing || (node->marks.backward && node->op != Op::finish)) continue;
    if (has_layout(node->op) || node->op == Op::scan ||
        (node->op == Op::reduce && !is_unrolled(*node)))
      own = Computed::all;
    for (Value* operand : node->operands) {
      bool picks = node->op == Op::gather ? operand == node->operands[0]
                                          : node->op == Op::view && follows_check[operand] &&
                                                !shows_all(node->result());
      computed[operand] = std::max(computed[operand], picks ? Computed::part : own);
    }
  }
  return computed;
}

/// `x`, with size 1 along each axis that it is broadcast over.
Tensor without_repeats(Tensor x) {
  Window window = window_of(x.value());
  for (int k = 0; k < x.rank(); ++k) {
    auto varies = [&](Expr e) { return uses_variable(e, k); };
    if (!varies(window.valid) && std::ranges::none_of(window.map, varies))
      x = x.slice(k, 0, min(x.size(k), 1));
  }
  return x;
}

/// A bound on an index that is cut from the bits of a byte, as the code of a packed weight is. It
/// is never negative. Nothing for any other index.
std::optional<int64_t> largest_code(const Value* index, int depth = 0) {
  constexpr int kDeepest = 8;
  const Node& node = *index->node;
  auto operand = [&](size_t k) {
    return depth < kDeepest ? largest_code(node.operands[k], depth + 1) : std::nullopt;
  };
  if (auto number = constant_of(index); number && !is_float(index->type.dtype)) {
    const int64_t whole = std::get<int64_t>(*number);
    return whole >= 0 ? std::optional(whole) : std::nullopt;
  }
  if (node.op == Op::view || (is_math(node, Math::convert) && index->type.dtype == DType::i64))
    return operand(0);
  if (is_math(node, Math::bit_and) && constant_of(node.operands[1])) return operand(1);
  if (is_math(node, Math::shift_right) && constant_of(node.operands[1])) {
    auto bits = operand(0), shift = operand(1);
    return bits && shift && *shift < 64 ? std::optional(*bits >> *shift) : std::nullopt;
  }
  if (is_math(node, Math::where)) {
    // Indexing adds the extent to a negative index.
    const Node& test = *node.operands[0]->node;
    const bool wraps = is_math(test, Math::lt) && test.operands[0] == node.operands[2] &&
                       is_constant(test.operands[1], 0);
    auto chosen = wraps ? 0 : operand(1), other = operand(2);
    if (chosen && other) return std::max(*chosen, *other);
  }
  return index->type.dtype == DType::u8 ? std::optional(limits(DType::u8).high) : std::nullopt;
}

bool cannot_fail(const Node& node) {
  if (node.op != Op::gather || node.operands.size() != 2) return false;
  auto largest = largest_code(node.operands[1]);
  return largest && proves_within(*largest, node.arguments[1].shape()[0]);
}

void add_check(Rewriter& out, const Node& node) {
  out.continue_from({.origin = node.origin});
  auto keep = [&](Tensor checked) {
    out.single({.op = Op::output, .operands = {checked.value()}, .marks = {.effect = true}},
               dense(checked.value()->type));
  };
  if (node.op == Op::require) {
    Tensor ok(out, out[node.operands[0]]);
    return keep(node.marks.bounds ? ok.require_in_range(ok)
                                  : ok.require(ok, node.arguments[0].as<std::string>()));
  }
  Shape extents = node.arguments[1].shape();
  for (size_t k = 0; k < extents.size(); ++k) {
    Tensor index =
        without_repeats({out, out[node.operands[node.operands.size() - extents.size() + k]]});
    Tensor ok = (index >= 0) & (index < index.number(extents[k]));
    keep(ok.require_in_range(ok));
  }
}

/// Whether no values in its operands can make the call raise. Sorts are listed because a
/// `BlockMask` is made with more of them than attention reads.
bool checks_nothing(const Node& call) {
  return call.name.starts_with("hotpass.") || call.name.starts_with("aten.sort.") ||
         (call.name.starts_with("aten.") && call.marks.aliases);
}

void keep_unused_calls(const Graph& graph) {
  const NodeSet live = live_nodes(graph), late = nodes_after_tangents(graph);
  for (const auto& node : graph.nodes()) {
    if (node->op != Op::call || live.contains(node.get()) || late.contains(node.get())) continue;
    node->marks.effect = !node->marks.backward && !checks_nothing(*node);
  }
}

} // namespace

Graph keep_unused_checks(Graph graph) {
  keep_unused_calls(graph);
  std::vector<const Node*> checking;
  PerValue<bool> follows_check(graph);
  for (const auto& node : graph.nodes()) {
    bool checks = node->op == Op::gather || node->op == Op::scatter || node->op == Op::require;
    if (checks && !node->marks.backward && !cannot_fail(*node)) checking.push_back(node.get());
    for (const Value* operand : node->operands) checks |= follows_check[operand];
    for (const Value& result : node->results)
      follows_check[&result] = checks && !has_layout(node->op);
  }
  PerValue<Computed> computed = find_computed(graph, follows_check);
  std::erase_if(checking, [&](const Node* node) {
    return computed[&node->results[0]] >=
           (node->op == Op::scatter ? Computed::part : Computed::all);
  });
  if (checking.empty()) return graph;
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    // At the end, since nothing is hoisted across an effect.
    for (const Node* unchecked : node.op == Op::finish ? checking : std::vector<const Node*>())
      add_check(out, *unchecked);
    return false;
  });
}

} // namespace hotpass
