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

/// Whether `value`, wherever `chosen` holds, is the element of a gradient that `attention` would
/// put at `position`, if it laid out each gradient like the operand that it belongs to.
bool is_in_place(Value* value, Expr chosen, Expr position, const Node& attention,
                 const PerValue<std::vector<Node*>>& users) {
  const Node& node = *value->node;
  if (users[value].size() != 1) return false;
  if (is_math(node, Math::where)) {
    const Atom* test = formula_of(node.operands[0]).value_or(0).atom();
    return test != nullptr && test->kind == Atom::nonneg &&
           is_in_place(node.operands[1], chosen * Expr(*test), position, attention, users) &&
           is_in_place(node.operands[2], chosen * less(test->a, 0), position, attention, users);
  }
  Window window = window_of(value);
  if (window.source->node != &attention || users[window.source].size() != 1) return false;
  const auto position_in_results = window.source - attention.results.data();
  if (position_in_results > A::v) return false;
  const Type& like = attention.value(position_in_results)->type;
  return chosen * window.valid == chosen && like.offset + dot(window.map, like.strides) == position;
}

/// The `buffer` that holds the three gradients and nothing else, each where its operand lies in the
/// memory that those share; or null.
const Node* joint_buffer(const Node& attention, const PerValue<std::vector<Node*>>& users) {
  const Value* value = &attention.results[0];
  while (value->node->op != Op::buffer) {
    if (users[value].size() != 1) return nullptr;
    const Node& user = *users[value][0];
    if (user.op != Op::view && user.op != Op::buffer && !is_math(user, Math::where)) return nullptr;
    value = &user.results[0];
  }
  // With as many elements as the gradients have, none can fall outside it, or on another.
  Expr elements = 0;
  for (const Value& gradient : gradients_of(attention)) elements = elements + gradient.type.numel();
  const Type& type = value->type;
  bool is_joint = is_dense(type) && type.numel() == elements &&
                  is_in_place(value->node->operands[0], 1,
                              dot(coordinates(type.sizes), type.strides), attention, users);
  return is_joint ? value->node : nullptr;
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
    out.replace(*buffer, {added.result()});
    for (size_t k = 3; k < node.results.size(); ++k) out[&node.results[k]] = &added.results[k - 2];
    for (const Value& gradient : gradients_of(node)) {
      for (const Node* user = users[&gradient][0]; user != buffer;
           user = users[&user->results[0]][0]) {
        replaced.insert(user);
      }
    }
    replaced.insert(buffer);
    return true;
  });
}

} // namespace hotpass
