#include "passes/linear_layers.h"

#include <unordered_set>

#include "ir/builder.h"

namespace hotpass {
namespace {

using Users = PerValue<std::vector<Node*>>;

/// An MLP widens at most this much. A lone layer that widens more is taken to be a head.
constexpr int64_t kWidestHidden = 4;

/// Whether it has the form of a layer's forward: rows in, and rows out.
bool maps_rows(const Node& node) {
  return (node.op == Op::matmul || node.op == Op::grouped_matmul) && node.type().rank() == 2;
}

Shape transposed(Shape axes) {
  std::swap(axes.end()[-2], axes.back());
  return axes;
}

/// What `value` shows or converts.
const Value* source_of(const Value* value) {
  while (value->node->op == Op::view || value->node->op == Op::buffer ||
         is_math(*value->node, Math::convert))
    value = value->node->operands[0];
  return value;
}

/// Whether both have the same elements, in the same or in transposed places.
bool is_same_matrix(Value* a, Value* b) {
  Window first = window_of(a);
  Window second = window_of(b);
  if (first.source != second.source || first.valid != 1 || second.valid != 1) return false;
  if (a == b) return true;
  if (a->type.sizes != transposed(b->type.sizes)) return false;
  Substitution swap(transposed(coordinates(a->type.sizes)));
  for (Expr& e : second.map) e = swap(e);
  return first.map == second.map;
}

/// Whether the second factor of `matmul` can be a weight. In attention or in an optimizer's
/// iteration, it is the first factor again or comes from another GEMM.
bool has_weight(const Node& matmul) {
  if (source_of(matmul.value(0)) == source_of(matmul.value(1))) return false;
  std::unordered_set<const Node*> seen;
  for (std::vector<const Node*> stack{matmul.value(1)->node}; !stack.empty();) {
    const Node* node = stack.back();
    stack.pop_back();
    // A call may be the all-gather of a weight.
    if (node->op == Op::call || !seen.insert(node).second) continue;
    if (refers_to_operands(node->op)) return false;
    for (const Value* operand : node->operands) stack.push_back(operand->node);
  }
  return true;
}

/// The start of a softmax, or a choice of the largest.
bool ranks(const Node& node) {
  constexpr std::string_view kRankings[] = {"aten.topk.", "aten.sort.", "aten.argmax."};
  if (node.op == Op::reduce) return node.math == Math::max;
  return std::ranges::any_of(kRankings, [&](auto name) { return node.name.starts_with(name); });
}

/// Whether `node` adds what `layer` has made to an activation that was there before it.
bool is_residual(const Node& node, const Node& layer) {
  if (node.op == Op::scatter) return node.math == Math::add;
  return is_math(node, Math::add) && std::ranges::any_of(node.operands, [&](const Value* term) {
           const Value* source = source_of(term);
           return source->id < layer.results[0].id &&
                  source->type.numel().hint() >= layer.type().numel().hint();
         });
}

enum class Fate : uint8_t {
  ranked, ///< Logits, of a head or of a router.
  hidden, ///< Another layer reads it, or it joins the residual stream.
  last,   ///< It only reaches the loss or the caller.
};

/// Follows the result of `layer` through forward, as far as the next layers.
Fate fate_of(const Node& layer, const Users& users) {
  Fate fate = Fate::last;
  std::unordered_set<const Node*> seen;
  for (std::vector<const Node*> stack{&layer}; !stack.empty();) {
    const Node* node = stack.back();
    stack.pop_back();
    for (const Value& result : node->results) {
      for (const Node* user : users[&result]) {
        if (user->marks.backward || !seen.insert(user).second) continue;
        if (ranks(*user)) return Fate::ranked;
        if ((is_statement(user->op) && user->op != Op::finish && user->op != Op::assign) ||
            is_residual(*user, layer)) {
          fate = Fate::hidden;
        } else {
          stack.push_back(user);
        }
      }
    }
  }
  return fate;
}

/// Adds the matmuls of backward that multiply `factor`, which is `x` or `w`, into a result with
/// the sizes of the other one.
void find_gradients(LinearLayer& layer, size_t factor, const Users& users) {
  Value* known = layer.forward->value(factor);
  const Shape& sizes = layer.forward->value(1 - factor)->type.sizes;
  const Value* source = window_of(known).source;
  std::vector<Node*> readers = users[source];
  for (Node* user : users[source]) {
    if (user->op == Op::view) std::ranges::copy(users[user->result()], std::back_inserter(readers));
  }
  for (const Node* reader : readers) {
    if (reader->op != layer.forward->op || !reader->marks.backward ||
        (reader->type().sizes != sizes && reader->type().sizes != transposed(sizes)))
      continue;
    for (size_t k : {0, 1}) {
      if (is_same_matrix(known, reader->value(k)))
        layer.gradients.push_back({reader, 1 - k, factor == 0});
    }
  }
}

} // namespace

std::vector<LinearLayer> find_hidden_layers(const Graph& graph) {
  const Users users = users_of(graph);
  std::vector<LinearLayer> layers;
  for (const auto& node : graph.nodes()) {
    if (maps_rows(*node) && !node->marks.backward && has_weight(*node))
      layers.push_back({node.get()});
  }
  const bool is_alone = layers.size() == 1;
  std::erase_if(layers, [&](const LinearLayer& layer) {
    const Node& node = *layer.forward;
    if (node.origin->op.starts_with("aten.convolution")) return true;
    if (node.op == Op::grouped_matmul) return false; // Experts.
    const Shape& weight = node.value(1)->type.sizes;
    Fate fate = fate_of(node, users);
    return fate == Fate::ranked ||
           (fate == Fate::last &&
            !(is_alone && weight[1].hint() <= kWidestHidden * weight[0].hint()));
  });
  PerValue<size_t> readers(graph);
  for (const LinearLayer& layer : layers) ++readers[layer.forward->value(0)];
  for (LinearLayer& layer : layers) {
    layer.siblings = readers[layer.forward->value(0)];
    for (size_t factor : {0, 1}) find_gradients(layer, factor, users);
  }
  return layers;
}

} // namespace hotpass
