// Queries, keys and values that are cut from one matmul have their gradients put side by side for
// the matmuls of backward. Our attention kernels take any strides, so they write them there.

#include "ir/attention.h"
#include "ir/rewriter.h"
#include "passes/liveness.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

using A = AttentionArgument;

/// Of q, k and v. Those of captured tensors follow.
std::span<const Value> gradients_of(const Node& attention) { return {attention.results.data(), 3}; }

/// Whether the element of `value` at `at` is the element of `gradient` at its own coordinates.
bool reads_in_place(Value* value, const Shape& at, const Value& gradient) {
  if (value == &gradient) return at == coordinates(gradient.type.sizes);
  const Node& node = *value->node;
  Substitution here(at);
  if (is_math(node, Math::where)) {
    const std::optional<Expr> test = formula_of(node.operands[0]);
    const auto holds = test ? here(*test).constant() : std::nullopt;
    return holds && reads_in_place(node.operands[*holds != 0 ? 1 : 2], at, gradient);
  }
  if (node.op != Op::view) return false;
  Window window = window_of(value);
  for (Expr& coordinate : window.map) coordinate = here(coordinate);
  return here(window.valid) == 1 && reads_in_place(window.source, window.map, gradient);
}

/// The `buffer` that holds the three gradients and nothing else, each where its operand lies in the
/// memory that those share; or null. Only the value that it holds may have other users.
const Node* joint_buffer(const Node& attention, const PerValue<std::vector<Node*>>& users) {
  auto buffer_after = [&](const Value* value) -> const Node* {
    for (;; value = users[value][0]->result()) {
      const auto buffer = std::ranges::find(users[value], Op::buffer, &Node::op);
      if (buffer != users[value].end()) return *buffer;
      if (users[value].size() != 1 ||
          (users[value][0]->op != Op::view && !is_math(*users[value][0], Math::where))) {
        return nullptr;
      }
    }
  };
  const Node* buffer = buffer_after(attention.results.data());
  if (buffer == nullptr || !is_dense(buffer->type())) return nullptr;
  const Type& type = buffer->type();
  Expr elements = 0;
  for (size_t k : {A::q, A::k, A::v}) {
    const Value& gradient = attention.results[k];
    const Type& like = attention.value(k)->type;
    const Expr position = like.offset + dot(coordinates(like.sizes), like.strides);
    if (buffer_after(&gradient) != buffer ||
        !reads_in_place(buffer->operands[0], unflatten(position, type.sizes, order_of(type)),
                        gradient)) {
      return nullptr;
    }
    elements = elements + gradient.type.numel();
  }
  // With as many elements as the gradients have, the buffer holds nothing else.
  return type.numel() == elements ? buffer : nullptr;
}

} // namespace

Graph join_gradients(const Graph& graph) {
  auto users = users_of(graph);
  NodeSet replaced;
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (replaced.contains(&node)) return true;
    const Node* buffer = node.op == Op::attention_backward && node.arguments[A::places].is_none()
                             ? joint_buffer(node, users)
                             : nullptr;
    if (buffer == nullptr) return false;
    Node joined = node.with(out.operands_of(node));
    Argument::List places;
    for (size_t k : {A::q, A::k, A::v}) {
      Shape place = node.value(k)->type.strides;
      place.push_back(node.value(k)->type.offset);
      places.emplace_back(place);
    }
    joined.arguments[A::places] = std::move(places);
    std::vector<Type> types{buffer->type()};
    for (size_t k = 3; k < node.results.size(); ++k) types.push_back(node.results[k].type);
    Node& added = out.add(std::move(joined), std::move(types));
    out[buffer->operands[0]] = out[&buffer->results[0]] = added.result();
    for (size_t k = 3; k < node.results.size(); ++k) out[&node.results[k]] = &added.results[k - 2];
    for (const Value& gradient : gradients_of(node)) {
      for (const Value* value = &gradient; value != buffer->operands[0];) {
        replaced.insert(users[value][0]);
        value = users[value][0]->result();
      }
    }
    replaced.insert(buffer);
    return true;
  });
}

} // namespace hotpass
