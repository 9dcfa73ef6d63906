#include "passes/loss_head.h"

#include <map>
#include <ranges>

#include "passes/hoisting.h"

namespace hotpass {
namespace {

constexpr size_t kLargestHead = 400;
/// A value is a statistic if the logits are this many times as wide.
constexpr int64_t kLeastNarrowing = 16;

using Kind = LossHead::Kind;

/// Whether `node` is linear in those of its operands for which `varies` holds, taken together.
template <class Varies> bool is_linear(const Node& node, const Varies& varies) {
  const auto& x = node.operands;
  auto only_first = [&] { return std::none_of(x.begin() + 1, x.end(), varies); };
  auto is_term = [&](const Value* value) { return varies(value) || is_constant(value, 0); };
  if (x.empty() || !is_float(node.type().dtype)) return false;
  if (node.op == Op::view || node.op == Op::gather) return only_first();
  if (node.op == Op::reduce) return node.math == Math::add;
  if (node.op != Op::pointwise) return false;
  switch (node.math) {
  case Math::convert:
  case Math::neg:
  case Math::div: return only_first();
  case Math::mul: return varies(x[0]) != varies(x[1]);
  case Math::add:
  case Math::sub: return is_term(x[0]) && is_term(x[1]);
  case Math::where: return !varies(x[0]) && is_term(x[1]) && is_term(x[2]);
  default: return false;
  }
}

class HeadFinder {
public:
  explicit HeadFinder(const Graph& graph)
      : graph_(graph), hoisting_(graph), forward_(forward_nodes(graph)), users_(users_of(graph)) {}

  std::optional<LossHead> find(std::vector<const Node*> logits) const {
    LossHead head{.logits = std::move(logits)};
    for (const Node* node : head.logits) {
      if (!forward_.contains(node) || node->type().sizes[0] != head.rows()) return std::nullopt;
    }
    Ordered order;
    if (!grow(head, order)) return std::nullopt;
    add_statistics(head, order);
    if (!schedule(head, order)) return std::nullopt;
    head.seed = find_seed(head);
    return head;
  }

private:
  using Ordered = std::map<size_t, const Node*>; ///< By position.

  /// Collects the members, and the results that are none. `order` gets them and their users. False
  /// if something needs all rows of a wide member at once.
  bool grow(LossHead& head, Ordered& order) const {
    std::vector<RowMap> maps{RowMap::identity(head.rows())};
    for (const Node* node : head.logits) order.emplace(hoisting_.position(*node), node);
    for (auto [position, node] : order) { // It grows as it is walked.
      auto is_wide = [&](Value* v) { return head.member(v) != nullptr && head.member(v)->is_wide; };
      bool reads_wide = std::ranges::any_of(node->operands, is_wide);
      if (std::ranges::count(head.logits, node) != 0) {
        head.members[node] = {.layout = {maps[0], 1}, .is_wide = true};
        if (std::ranges::any_of(node->operands, [&](Value* v) { return head.member(v); }))
          return false;
      } else if (auto member = as_member(head, *node, maps)) {
        bool is_narrow = member->layout.width(node->type().sizes).hint() * kLeastNarrowing <=
                         head.logits[0]->type().sizes[1].hint();
        member->is_wide = reads_wide && !is_narrow;
        member->is_statistic = reads_wide && is_narrow;
        head.members[node] = *member;
      } else if (reads_wide) {
        auto result = as_result(head, *node);
        if (!result) return false;
        head.results.push_back(*result);
        continue;
      } else {
        for (const Value* operand : node->operands) {
          if (head.member(operand) != nullptr) head.members[operand->node].is_read_outside = true;
        }
        continue;
      }
      if (head.members.size() > kLargestHead) return false;
      for (const Node* user : users_[&node->results[0]])
        order.emplace(hoisting_.position(*user), user);
    }
    return true;
  }

  static std::optional<LossHead::Member> as_member(const LossHead& head, const Node& node,
                                                   std::vector<RowMap>& maps) {
    std::optional<RowLayout> layout;
    for (const Value* operand : node.operands) {
      const LossHead::Member* member = head.member(operand);
      if (member == nullptr) continue;
      if (node.op == Op::pointwise && layout && layout != member->layout) return std::nullopt;
      if (!layout) layout = member->layout;
    }
    if (!layout) return std::nullopt;
    if (node.op == Op::pointwise) return LossHead::Member{*layout};
    if (node.op == Op::reduce) {
      if (node.arguments[0].shape() != Shape{layout->column_axis}) return std::nullopt;
      return LossHead::Member{{layout->map}};
    }
    bool picks = node.op == Op::view || (node.op == Op::gather && node.operands.size() == 2);
    if (!picks || head.member(node.operands[0]) == nullptr) return std::nullopt;
    auto own = follow_rows(*layout, window_of_node(node), node.type().sizes, maps);
    const LossHead::Member* index = node.op == Op::gather ? head.member(node.operands[1]) : nullptr;
    if (!own || (index != nullptr && index->layout != own)) return std::nullopt;
    return LossHead::Member{*own};
  }

  std::optional<LossHead::Result> as_result(const LossHead& head, const Node& node) const {
    auto is_member = [&](const Value* value) { return head.member(value) != nullptr; };
    if (std::ranges::count_if(node.operands, is_member) != 1) return std::nullopt;
    const Value* source = *std::ranges::find_if(node.operands, is_member);
    const RowLayout& layout = head.member(source)->layout;
    const bool has_all_rows = layout.map == RowMap::identity(head.rows());
    auto result = [&](Kind kind) {
      return LossHead::Result{&node, kind, source, forward_.contains(&node) ? 0U : 1U};
    };
    if (node.op == Op::reduce) {
      if (layout.width(node.type().sizes) == 1) return result(Kind::total);
      if (has_all_rows && node.math == Math::add && product(layout.outer(node.type().sizes)) == 1)
        return result(Kind::column_sum);
    }
    // In forward a matmul would make this a layer of the model, and not its head.
    if (node.op != Op::matmul || !has_all_rows || forward_.contains(&node) ||
        node.type().rank() != 2 || node.value(2) != nullptr)
      return std::nullopt;
    const bool is_first = source == node.value(0);
    if (layout.column_axis == (is_first ? 0 : 1)) return result(Kind::inner_matmul);
    return is_first ? std::optional(result(Kind::row_matmul)) : std::nullopt;
  }

  /// Makes a result of each statistic that is needed outside, by itself or through other members.
  void add_statistics(LossHead& head, const Ordered& order) const {
    NodeSet needed;
    for (auto [position, node] : std::views::reverse(order)) {
      auto found = head.members.find(node);
      if (found == head.members.end() || !(found->second.is_read_outside || needed.contains(node)))
        continue;
      if (found->second.is_statistic) {
        head.results.push_back(
            {node, Kind::statistic, &node->results[0], forward_.contains(node) ? 0U : 1U});
        continue;
      }
      for (const Value* operand : node->operands) needed.insert(operand->node);
    }
    std::ranges::sort(head.results, {}, [&](auto& r) { return hoisting_.position(*r.node); });
  }

  /// Places the sweeps and finds the late nodes. False if two sweeps are not enough.
  bool schedule(LossHead& head, const Ordered& order) const {
    std::unordered_map<const Node*, size_t> sweeps;
    for (const LossHead::Result& result : head.results) {
      sweeps[result.node] = result.sweep;
      if (result.sweep == 1 && head.starts[1] == nullptr) head.starts[1] = result.node;
    }
    if (std::ranges::none_of(head.results, [](auto& result) { return result.sweep == 0; }))
      return false;
    // The first sweep runs as late as it can, so that more of what it reads is there.
    auto first = std::ranges::find_if(order, [&](auto& entry) {
      return !head.members.contains(entry.second) || !forward_.contains(entry.second);
    });
    head.starts[0] = first->second;

    // How many sweeps must have run before a value can be had whole, and inside of a sweep.
    PerValue<size_t> whole(graph_);
    PerValue<size_t> inside(graph_);
    for (const auto& node : graph_.nodes()) {
      bool is_tangent = node->op == Op::parameter && node->marks.backward;
      size_t outer = is_tangent || !hoisting_.can_move(*node, *head.starts[0]) ? 1 : 0;
      if (outer == 1 && head.starts[1] != nullptr && !hoisting_.can_move(*node, *head.starts[1]))
        outer = 2;
      bool is_result = sweeps.contains(node.get());
      size_t inner = is_result && node->op == Op::matmul ? 0 : outer;
      for (const Value* operand : node->operands) {
        outer = std::max(outer, whole[operand]);
        inner = std::max(inner, inside[operand]);
      }
      if (is_result && inner > sweeps[node.get()]) return false;
      if (is_result) outer = sweeps[node.get()] + 1;
      if (!head.members.contains(node.get())) inner = outer;
      if (inner > 0) head.late.insert(node.get());
      for (const Value& value : node->results) {
        whole[&value] = outer;
        inside[&value] = inner;
      }
    }
    return true;
  }

  /// Walks back from the second sweep's results through linear nodes, and takes the last scalar
  /// that all late paths have led through. Stopping at the first would take `tangent / count`,
  /// which is infinite if no label counts.
  const Value* find_seed(const LossHead& head) const {
    auto is_late = [&](const Value* value) { return head.late.contains(value->node); };
    std::map<std::pair<size_t, int>, const Value*> frontier;
    auto reach = [&](const Value* value) {
      frontier.emplace(std::pair{hoisting_.position(*value->node), value->id}, value);
    };
    for (const LossHead::Result& result : head.results) {
      if (result.sweep == 0) continue;
      auto is_other = [&](const Value* value) { return value != result.source && is_late(value); };
      bool is_sum = result.node->op != Op::reduce || result.node->math == Math::add;
      if (!is_late(result.source) || !is_sum ||
          (result.kind != Kind::statistic && std::ranges::any_of(result.node->operands, is_other)))
        return nullptr;
      reach(result.source);
    }
    const Value* seed = nullptr;
    while (!frontier.empty()) {
      const Value* value = frontier.extract(std::prev(frontier.end())).mapped();
      const Node& node = *value->node;
      bool is_member = head.member(value) != nullptr;
      if (frontier.empty() && !is_member && value->type.kind == Type::tensor &&
          value->type.numel() == 1)
        seed = value;
      auto needs_sweep = [&](const Value* v) { return !is_member && head.member(v) != nullptr; };
      if (!is_linear(node, is_late) || !hoisting_.can_move(node, *head.starts[0]) ||
          std::ranges::any_of(node.operands, needs_sweep))
        break;
      for (const Value* operand : node.operands) {
        if (is_late(operand)) reach(operand);
      }
    }
    return seed != nullptr && is_float(seed->type.dtype) ? seed : nullptr;
  }

  const Graph& graph_;
  Hoisting hoisting_;
  NodeSet forward_;
  PerValue<std::vector<Node*>> users_;
};

bool overlap(const LossHead& a, const LossHead& b) {
  auto has = [&](const Node* node) {
    return a.members.contains(node) ||
           std::ranges::count(a.results, node, &LossHead::Result::node) != 0;
  };
  return std::ranges::any_of(b.members, [&](auto& entry) { return has(entry.first); }) ||
         std::ranges::any_of(b.results, has, &LossHead::Result::node);
}

} // namespace

Window window_of_node(const Node& node) {
  return {node.operands[0], node.arguments[0].shape(),
          node.op == Op::view ? node.arguments[1].as<Expr>() : 1};
}

const LossHead::Member* LossHead::member(const Value* value) const {
  auto found = members.find(value->node);
  return found == members.end() ? nullptr : &found->second;
}

std::vector<LossHead> find_loss_heads(const Graph& graph,
                                      const std::function<bool(const Node&)>& is_wanted) {
  std::optional<HeadFinder> finder;
  std::vector<LossHead> heads;
  for (const auto& node : graph.nodes()) {
    if (node->op != Op::matmul || node->type().rank() != 2 ||
        (node->value(2) != nullptr && node->value(2)->type.rank() != 1) || !is_wanted(*node))
      continue;
    if (!finder) finder.emplace(graph);
    auto head = finder->find({node.get()});
    if (!head) continue;
    auto meets = [&](const LossHead& other) { return overlap(other, *head); };
    auto other = std::ranges::find_if(heads, meets);
    if (other == heads.end()) {
      heads.push_back(std::move(*head));
    } else if (std::ranges::count_if(heads, meets) == 1) {
      std::vector<const Node*> both = other->logits;
      both.push_back(node.get());
      if (auto joined = finder->find(both)) *other = std::move(*joined);
    }
  }
  return heads;
}

} // namespace hotpass
