#include "passes/hoisting.h"

#include "passes/liveness.h"

namespace hotpass {

Hoisting::Hoisting(const Graph& graph) {
  Place next{0, 0};
  for (const auto& node : graph.nodes()) {
    places_[node.get()] = next;
    ++next.position;
    // An `assign` changes nothing that another node can see.
    next.effects_before += node->has_effect() && node->op != Op::assign ? 1 : 0;
  }
}

bool Hoisting::can_move(const Node& node, const Node& goal) const {
  return position(node) < position(goal) ||
         (!is_statement(node.op) && node.op != Op::output &&
          places_.at(&node).effects_before == places_.at(&goal).effects_before);
}

bool Hoisting::can_precede(const Value* value, const Node& node) const {
  NodeSet seen;
  for (std::vector<const Node*> stack{value->node}; !stack.empty();) {
    const Node* needed = stack.back();
    stack.pop_back();
    if (position(*needed) < position(node) || !seen.insert(needed).second) continue;
    if (!can_move(*needed, node)) return false;
    for (const Value* operand : needed->operands) stack.push_back(operand->node);
  }
  return true;
}

Value* hoist(Rewriter& out, const Value* old) {
  for (std::vector<const Value*> stack{old}; !stack.empty();) {
    const Value* value = stack.back();
    size_t before = stack.size();
    if (out[value] == nullptr) {
      for (const Value* operand : value->node->operands) {
        if (out[operand] == nullptr) stack.push_back(operand);
      }
      if (stack.size() == before) out.keep(*value->node);
    }
    if (stack.size() == before) stack.pop_back();
  }
  return out[old];
}

void replace_keeping_layout(Rewriter& out, const Node& node, Value* value,
                            const std::vector<Node*>& readers) {
  replace_keeping_layout(out, node.results.front(), value, readers);
}

void replace_keeping_layout(Rewriter& out, const Value& old, Value* value,
                            const std::vector<Node*>& readers) {
  bool is_addressed = std::ranges::any_of(readers, [](const Node* user) {
    // `place-operands` sees to the other readers that need memory.
    return user->op == Op::alias || user->op == Op::call || user->op == Op::grouped_matmul ||
           user->op == Op::finish;
  });
  out[&old] = is_addressed ? out.buffer(value, old.type) : value;
}

} // namespace hotpass
