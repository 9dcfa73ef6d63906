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

} // namespace

Graph drop_absent(const Graph& graph, const std::vector<bool>& missing) {
  PerValue<Flow> flow(graph);
  size_t tangents = 0;
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (node.op == Op::either) {
      const Value* chosen = node.operands[flow[node.operands[0]] == Flow::absent ? 1 : 2];
      flow[&node.results[0]] = flow[chosen];
      out.replace(node, {out[chosen]});
      return true;
    }
    Flow state = node.op == Op::absent ? Flow::absent : Flow::independent;
    for (const Value* operand : node.operands) state = std::max(state, flow[operand]);
    // A derivative that ignores its argument still adds its share.
    if (state == Flow::absent && is_math(node, Math::add) &&
        std::ranges::any_of(node.operands, [&](const Value* term) {
          return flow[term] == Flow::independent && !is_constant(term, 0);
        })) {
      state = Flow::independent;
    }
    if (node.op == Op::parameter && node.marks.backward) {
      state = tangents < missing.size() && missing[tangents] ? Flow::absent : Flow::live;
      ++tangents;
    }
    for (const Value& result : node.results) flow[&result] = state;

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
