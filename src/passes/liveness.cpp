#include "passes/liveness.h"

#include "ir/rewriter.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

/// `live`, the nodes for which `is_root` holds, and all that these depend on.
template <class IsRoot>
NodeSet with_dependencies(const Graph& graph, NodeSet live, const IsRoot& is_root) {
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    const Node& node = **it;
    if (is_root(node)) live.insert(&node);
    if (!live.contains(&node)) continue;
    for (const Value* operand : node.operands) live.insert(operand->node);
  }
  return live;
}

} // namespace

NodeSet nodes_after_tangents(const Graph& graph) {
  NodeSet late;
  for (const auto& node : graph.nodes()) {
    bool is_tangent = node->op == Op::parameter && node->marks.backward;
    auto is_late = [&](const Value* operand) { return late.contains(operand->node); };
    if (is_tangent || std::any_of(node->operands.begin(), node->operands.end(), is_late))
      late.insert(node.get());
  }
  return late;
}

NodeSet forward_nodes(const Graph& graph) {
  NodeSet results;
  for (const Argument& output : graph.outputs()) {
    if (const Value* value = graph.finish().value(output)) results.insert(value->node);
  }
  const NodeSet late = nodes_after_tangents(graph);
  return with_dependencies(graph, std::move(results), [&](const Node& node) {
    return !node.marks.backward && !late.contains(&node) &&
           (!node.is_pure() || node.op == Op::parameter || node.marks.save);
  });
}

NodeSet live_nodes(const Graph& graph) {
  return with_dependencies(graph, {}, [](const Node& node) {
    return node.has_effect() || node.op == Op::parameter || node.op == Op::finish;
  });
}

Graph prune(const Graph& graph) {
  NodeSet live = live_nodes(graph);
  return rewrite(graph, [&](Rewriter&, const Node& node) { return !live.contains(&node); });
}

} // namespace hotpass
