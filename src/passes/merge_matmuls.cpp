// Matmuls of one input with several weights, such as the projections for queries, keys and values,
// become one matmul with the weights side by side. So do their gradients:
//
//     q = matmul(x, wq)                        w = concatenate(wq, wk)
//     k = matmul(x, wk)                        q, k = split(matmul(x, w))
//     dx = matmul(dq, wq.T)              =>    d = concatenate(dq, dk)
//        + matmul(dk, wk.T)                    dx = matmul(d, w.T)
//     dwq = matmul(dq.T, x)                    dwq, dwk = split(matmul(d.T, x))
//     dwk = matmul(dk.T, x)

#include "ops/matmul.h"
#include "passes/hoisting.h"
#include "passes/liveness.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

/// Weights that need no cast are only worth copying if that takes less time than a launch.
constexpr int64_t kLargestCopiedWeights = 4 << 20;
constexpr size_t kMostMerged = 4;
constexpr int kLongestSum = 32;

using Nodes = std::vector<const Node*>;

bool is_matmul(const Node& node) { return node.op == Op::matmul && node.type().rank() == 2; }

bool is_transpose(Value* a, Value* b) {
  if (a->type.rank() != 2 || b->type.rank() != 2) return false;
  Window first = window_of(a);
  Window second = window_of(b);
  Shape at = coordinates(a->type.sizes);
  Substitution swap(Shape{at[1], at[0]});
  for (Expr& e : second.map) e = swap(e);
  return first.source == second.source && first.map == second.map && first.valid == 1 &&
         second.valid == 1 && a->type.sizes == pick(b->type.sizes, {1, 0});
}

/// The parameter that `value` is a view or a cast of, or null.
const Value* parameter_behind(const Value* value) {
  while (value->node->op == Op::view || is_math(*value->node, Math::convert))
    value = value->node->operands[0];
  return value->node->op == Op::parameter ? value : nullptr;
}

/// The nodes to merge: in each of these roles, one for each weight, or none if it stays apart.
struct Siblings {
  Nodes forward, input_gradients, weight_gradients, bias_gradients;
};

class MergeFinder {
public:
  explicit MergeFinder(const Graph& graph)
      : graph_(graph), hoisting_(graph), forward_(forward_nodes(graph)), users_(users_of(graph)),
        tangents_(graph) {
    int count = 0;
    for (const auto& node : graph.nodes()) {
      uint64_t reach = 0;
      if (node->op == Op::parameter && node->marks.backward) reach = uint64_t{1} << (count++ % 64);
      for (const Value* operand : node->operands) reach |= tangents_[operand];
      for (const Value& result : node->results) tangents_[&result] = reach;
    }
    knows_tangents_ = count <= 64;
  }

  const PerValue<std::vector<Node*>>& users() const { return users_; }

  std::vector<Siblings> find() {
    std::vector<Siblings> groups;
    for (const auto& node : graph_.nodes()) {
      if (!is_candidate(*node)) continue;
      Siblings group{.forward = siblings(*node)};
      if (group.forward.empty()) continue;
      taken_.insert(group.forward.begin(), group.forward.end());
      if (knows_tangents_) find_backward(group);
      groups.push_back(std::move(group));
    }
    return groups;
  }

private:
  const Node* first_of(const Nodes& nodes) const {
    return std::ranges::min(nodes, {}, [&](const Node* node) { return hoisting_.position(*node); });
  }

  bool is_candidate(const Node& node) const {
    if (!is_matmul(node) || !forward_.contains(&node) || taken_.contains(&node)) return false;
    auto width = node.type().sizes[1].constant();
    return width && *width % 8 == 0 && parameter_behind(node.value(1)) != nullptr;
  }

  bool can_join(const Node& node, const Node& first) const {
    return std::ranges::all_of(node.operands,
                               [&](const Value* v) { return hoisting_.can_precede(v, first); });
  }

  Nodes siblings(const Node& first) const {
    Nodes found;
    int64_t copied = 0;
    for (const Node* node : users_[first.value(0)]) {
      if (found.size() == kMostMerged || !is_candidate(*node) || node->value(0) != first.value(0) ||
          hoisting_.position(*node) < hoisting_.position(first) || !can_join(*node, first) ||
          std::ranges::count(found, node) != 0 || node->marks.recompute != first.marks.recompute ||
          node->marks.save != first.marks.save ||
          node->value(1)->order() != first.value(1)->order()) {
        continue;
      }
      const Type& weight = node->value(1)->type;
      if (parameter_behind(node->value(1))->type.dtype == weight.dtype)
        copied += weight.bytes_hint();
      found.push_back(node);
    }
    return found.size() > 1 && copied <= kLargestCopiedWeights ? found : Nodes();
  }

  /// The one node of backward that reads `value`, or a view of it, and `fits`; or null.
  template <class Fits> const Node* backward_reader(Value* value, const Fits& fits) const {
    Value* source = window_of(value).source;
    NodeSet readers(users_[source].begin(), users_[source].end());
    for (Node* user : users_[source]) {
      if (user->op == Op::view || is_math(*user, Math::convert))
        readers.insert(users_[user->result()].begin(), users_[user->result()].end());
    }
    for (Node* user : users_[value]) {
      if (is_math(*user, Math::convert))
        readers.insert(users_[user->result()].begin(), users_[user->result()].end());
    }
    std::erase_if(readers, [&](const Node* node) {
      return forward_.contains(node) || taken_.contains(node) || !fits(*node);
    });
    return readers.size() == 1 ? *readers.begin() : nullptr;
  }

  /// `find(k)` for each member of the group, if all are there and can be computed together.
  template <class Find> Nodes all_or_none(const Siblings& group, const Find& find) {
    Nodes nodes;
    for (size_t k = 0; k < group.forward.size(); ++k) {
      const Node* node = find(k);
      if (node == nullptr || std::ranges::count(nodes, node) != 0) return {};
      nodes.push_back(node);
    }
    const Node* first = first_of(nodes);
    for (const Node* node : nodes) {
      if (!can_join(*node, *first)) return {};
    }
    return nodes;
  }

  void find_backward(Siblings& group) {
    Nodes inputs = all_or_none(group, [&](size_t k) {
      Value* weight = group.forward[k]->value(1);
      return backward_reader(weight, [&](const Node& node) {
        return is_matmul(node) && node.value(2) == nullptr && is_transpose(node.value(1), weight);
      });
    });
    if (inputs.empty() || !are_summed(inputs)) return;
    // A gradient that may be absent alone must stay apart, or its weight would get zeros for None.
    auto gradient = [&](size_t k) { return inputs[k]->value(0); };
    for (size_t k = 0; k < inputs.size(); ++k) {
      if (tangents_[gradient(k)] != tangents_[gradient(0)]) return;
    }
    Value* input = group.forward[0]->value(0);
    group.input_gradients = inputs;
    group.weight_gradients = all_or_none(group, [&](size_t k) {
      return backward_reader(gradient(k), [&](const Node& node) {
        return is_matmul(node) && node.value(2) == nullptr && node.value(1) == input &&
               is_transpose(node.value(0), gradient(k));
      });
    });
    group.bias_gradients = all_or_none(group, [&](size_t k) {
      return backward_reader(gradient(k), [&](const Node& node) {
        if (node.op != Op::reduce || node.math != Math::add) return false;
        const Value* summed = node.operands[0];
        bool is_widened = is_half(gradient(k)->type.dtype) && summed->type.dtype == DType::f32 &&
                          is_math(*summed->node, Math::convert);
        return (is_widened ? summed->node->operands[0] : summed) == gradient(k) &&
               node.arguments[0].shape() == Shape{0};
      });
    });
    for (Nodes* role : {&group.weight_gradients, &group.bias_gradients}) {
      if (role->empty()) continue;
      const Node* first = first_of(*role);
      auto is_ready = [&](const Node* node) {
        return hoisting_.can_precede(node->value(0), *first);
      };
      if (!std::ranges::all_of(inputs, is_ready)) role->clear();
    }
    for (const Nodes& role : {inputs, group.weight_gradients, group.bias_gradients})
      taken_.insert(role.begin(), role.end());
  }

  /// Whether the matmuls are terms of one sum, all through the same view, and have no other use.
  bool are_summed(const Nodes& matmuls) const {
    std::unordered_map<const Node*, size_t> arrivals;
    const Node* model = nullptr;
    for (const Node* member : matmuls) {
      const Value* value = &member->results[0];
      const Node* view = nullptr;
      for (int k = 0; k < kLongestSum && users_[value].size() == 1; ++k) {
        const Node* user = users_[value][0];
        if (k == 0 && user->op == Op::view) {
          view = user;
        } else if (!is_math(*user, Math::add) &&
                   !(is_math(*user, Math::convert) && is_float(user->type().dtype))) {
          break;
        }
        if (member == matmuls[0]) model = view;
        if ((view == nullptr) != (model == nullptr) ||
            (view != nullptr &&
             (view->arguments != model->arguments || view->type() != model->type())))
          return false;
        if (++arrivals[user] == matmuls.size()) return true;
        value = &user->results[0];
      }
    }
    return false;
  }

  const Graph& graph_;
  Hoisting hoisting_;
  NodeSet forward_, taken_;
  PerValue<std::vector<Node*>> users_;
  PerValue<uint64_t> tangents_; ///< A bit for each tangent that reaches the value.
  bool knows_tangents_;
};

/// Gives the replacement for one member of a group. Each member of a role builds the same merged
/// node, and the builder merges those into the first.
class Merger {
public:
  Merger(Rewriter& out, const Siblings& group, const Node& node)
      : out_(out), group_(group), node_(node) {}

  Tensor forward() {
    std::vector<Tensor> biases;
    bool has_bias = false;
    for (const Node* member : group_.forward) {
      const Type& type = member->type();
      has_bias |= member->value(2) != nullptr;
      biases.push_back(
          member->value(2) != nullptr
              ? operand(*member, 2)
              : Tensor(out_, out_.constant(0.0, type.dtype, {type.sizes[1]}, type.device)));
    }
    Tensor whole = matmul(operand(node_, 0), weights(),
                          has_bias ? concatenate(biases, 0) : Tensor(), node_.type().dtype);
    whole.value()->node->marks.save |= node_.marks.save;
    return share(whole, group_.forward, 1);
  }

  /// The first term becomes the whole sum. The others become absent, and `drop_absent` removes
  /// them.
  Tensor input_gradient() {
    if (&node_ == group_.input_gradients[0])
      return matmul(gradients(), weights().transpose(0, 1), {}, node_.type().dtype);
    const Type& type = node_.type();
    return {out_, out_.single({.op = Op::absent},
                              {.dtype = type.dtype, .device = type.device, .sizes = type.sizes})};
  }

  Tensor weight_gradient() {
    Tensor whole = matmul(gradients().transpose(0, 1), operand(node_, 1), {}, node_.type().dtype);
    return share(whole, group_.weight_gradients, 0);
  }

  Tensor bias_gradient() { return share(gradients().widen().sum({0}), group_.bias_gradients, 1); }

private:
  Tensor operand(const Node& node, size_t k) {
    Tensor tensor(out_, hoist(out_, node.value(k)));
    out_.continue_from(node_);
    return tensor;
  }

  /// Joined in the order of their memory, so that the copy reads and writes along rows.
  Tensor weights() {
    Order order = group_.forward[0]->value(1)->order();
    std::vector<Tensor> pieces;
    for (const Node* member : group_.forward) pieces.push_back(operand(*member, 1).permute(order));
    return concatenate(pieces, order[1]).stored().permute(order);
  }

  Tensor gradients() {
    std::vector<Tensor> pieces;
    for (const Node* member : group_.input_gradients) pieces.push_back(operand(*member, 0));
    return concatenate(pieces, 1).stored();
  }

  Tensor share(Tensor whole, const Nodes& role, int axis) const {
    Expr start = 0;
    for (size_t k = 0; role[k] != &node_; ++k) start = start + role[k]->type().sizes[axis];
    return whole.slice(axis, start, node_.type().sizes[axis]);
  }

  Rewriter& out_;
  const Siblings& group_;
  const Node& node_;
};

} // namespace

Graph merge_matmuls(const Graph& graph) {
  MergeFinder finder(graph);
  std::vector<Siblings> groups = finder.find();
  std::unordered_map<const Node*, std::pair<const Siblings*, Tensor (Merger::*)()>> members;
  for (const Siblings& group : groups) {
    for (const Node* node : group.forward) members[node] = {&group, &Merger::forward};
    for (const Node* node : group.input_gradients)
      members[node] = {&group, &Merger::input_gradient};
    for (const Node* node : group.weight_gradients)
      members[node] = {&group, &Merger::weight_gradient};
    for (const Node* node : group.bias_gradients) members[node] = {&group, &Merger::bias_gradient};
  }
  return drop_absent(rewrite(graph, [&](Rewriter& out, const Node& node) {
    auto found = members.find(&node);
    if (found == members.end()) return false;
    Merger merger(out, *found->second.first, node);
    Value* value = (merger.*found->second.second)().value();
    if (node.op == Op::matmul) {
      replace_keeping_layout(out, node, value, finder.users()[&node.results[0]]);
    } else {
      out.replace(node, {value});
    }
    return true;
  }));
}

} // namespace hotpass
