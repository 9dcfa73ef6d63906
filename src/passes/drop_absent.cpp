// Backward is linear in its tangents, so a value that depends only on absent ones is absent too.
// With %h absent:
//
//     a = mul(%g, c)              a = mul(%g, c)
//     b = mul(%h, z)         =>
//     d = add(a, b)               d = a
//     e = neg(%h)                 e = none

#include "ir/rewriter.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

/// Whether a value depends on no tangent, only on absent ones, or on one that is there. A node
/// takes the greatest state among its operands.
enum class Flow : uint8_t { independent, absent, live };

Value* zeros_like(Builder& out, const Value* old) {
  const Type& type = old->type;
  HOTPASS_CHECK(type.has_elements(), "a gradient that is not a plain tensor is missing");
  Value* zeros = out.constant(int64_t{0}, type.dtype, type.sizes, type.device);
  return has_layout(old->node->op) ? out.buffer(zeros, type) : zeros;
}

/// Whether torch sums two gradients that have no tensor type, as complex ones have not.
bool adds_objects(const Node& node) {
  return node.name == "aten.add.Tensor" && node.operands.size() == 2 &&
         node.arguments.back() == Argument(1) &&
         std::ranges::all_of(node.operands, [](Value* v) { return v->type.kind == Type::object; });
}

bool is_tangent(const Node& node) { return node.op == Op::parameter && node.marks.backward; }

/// The state of a node that is not a tangent, given a function from each operand to its state.
template <class FlowOf> Flow flow_of(const Node& node, const FlowOf& flow) {
  if (node.op == Op::either) {
    const Flow tested = flow(node.operands[0]);
    return tested == Flow::absent                 ? flow(node.operands[1])
           : tested == Flow::live                 ? Flow::live
           : flow(node.operands[2]) == Flow::live ? Flow::live
                                                  : Flow::independent;
  }
  Flow state = node.op == Op::absent ? Flow::absent : Flow::independent;
  for (const Value* operand : node.operands) state = std::max(state, flow(operand));
  // A sum keeps a term that depends on no tangent.
  auto stays = [&](const Value* term) {
    return flow(term) == Flow::independent && !is_constant(term, 0);
  };
  const bool is_kept = state == Flow::absent && is_math(node, Math::add) &&
                       std::ranges::any_of(node.operands, stays);
  return is_kept ? Flow::independent : state;
}

/// Whether `value` would be absent if `cause` were, with all else as in `flow`.
bool vanishes_with(const Value* value, const Value* cause, const PerValue<Flow>& flow) {
  std::unordered_map<const Value*, Flow> changed{{cause, Flow::absent}};
  const std::function<Flow(const Value*)> without = [&](const Value* v) {
    if (auto found = changed.find(v); found != changed.end()) return found->second;
    if (v->id < cause->id || flow[v] != Flow::live || is_tangent(*v->node)) return flow[v];
    const Flow state = flow_of(*v->node, without);
    return changed[v] = state;
  };
  return without(value) == Flow::absent;
}

/// Decides an `either`, unless it `may_wait` for `missing` and that would make a difference.
void decide(Rewriter& out, const Node& either, const PerValue<Flow>& flow, bool may_wait) {
  const Value *tested = either.operands[0], *without = either.operands[1];
  const Value* with = either.operands[2];
  if (flow[tested] == Flow::absent) return out.replace(either, {out[without]});
  Value* result = flow[with] == Flow::absent ? zeros_like(out, with) : out[with];
  const bool is_open = may_wait && flow[tested] == Flow::live &&
                       !(flow[without] == Flow::absent && flow[with] == Flow::live &&
                         vanishes_with(with, tested, flow));
  if (is_open) {
    Value* other = flow[without] == Flow::absent ? out.single({.op = Op::absent}, either.type())
                                                 : out[without];
    result = out.copy(either, {out[tested], other, result})[0];
  }
  out.replace(either, {result});
}

} // namespace

Graph drop_absent(const Graph& graph, const std::vector<bool>& missing) {
  const bool may_wait =
      missing.empty() &&
      std::ranges::count_if(graph.nodes(), [](const auto& node) { return is_tangent(*node); }) > 1;
  PerValue<Flow> flow(graph);
  size_t tangents = 0;
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    Flow state = flow_of(node, [&](const Value* operand) { return flow[operand]; });
    if (is_tangent(node)) {
      state = tangents < missing.size() && missing[tangents] ? Flow::absent : Flow::live;
      ++tangents;
    }
    for (const Value& result : node.results) flow[&result] = state;

    if (node.op == Op::either) {
      decide(out, node, flow, may_wait);
      return true;
    }
    if (node.op == Op::finish) {
      Node finish{.op = Op::finish, .arguments = node.arguments};
      for_each_leaf(finish.arguments, [&](Argument& item) {
        if (const Value* old = node.value(item))
          item = finish.refer(flow[old] == Flow::absent ? nullptr : out[old]);
      });
      out.add(std::move(finish), {});
      return true;
    }
    if (state == Flow::absent) return true;
    std::vector<Value*> operands = out.operands_of(node);
    for (size_t k = 0; k < operands.size(); ++k) {
      if (flow[node.operands[k]] != Flow::absent) continue;
      if (is_math(node, Math::add) || adds_objects(node)) {
        out.replace(node, {out[node.operands[1 - k]]});
        return true;
      }
      operands[k] = zeros_like(out, node.operands[k]);
    }
    out.replace(node, out.copy(node, operands));
    return true;
  });
}

} // namespace hotpass
