#include "passes/storage.h"

#include "ir/scan.h"

namespace hotpass {
namespace {

constexpr int64_t kLongestUnrolled = 8;
// The most arithmetic, in the units of `MathInfo::cost`, that is inlined into a value's readers:
constexpr int64_t kCostToRepeat = 64;    // if several kernels would each repeat it;
constexpr int64_t kCostToBroadcast = 12; // if each element of a broadcast would repeat it;
constexpr int64_t kCostOfKernel = 400;   // at all. This bounds kernels and the depth of recursion.
constexpr size_t kMostReads = 24;
constexpr int kMostDivisions = 4;

/// What a kernel must do to compute a value from stored ones, if that value is not stored.
struct InlineCost {
  std::vector<const Value*> reads;
  int64_t cost = 0;
  int divisions = 0; ///< The longest chain of views that divide positions.
};

/// Whether a view's map has a division, as a reshape's has. Substituting one such map into another
/// can double the length of an index expression.
bool divides_positions(const Node& node) {
  if (node.op != Op::view && node.op != Op::gather) return false;
  Shape map = node.arguments[0].shape();
  return std::any_of(map.begin(), map.end(), [](Expr e) {
    bool divides = false;
    for_each_atom(e, [&](const Atom& atom) { divides |= atom.has_variables && !atom.is_leaf(); });
    return divides;
  });
}

int64_t own_cost(const Node& node) {
  switch (node.op) {
  case Op::pointwise: return info(node.math).cost;
  case Op::random: return 24;
  case Op::constant: return 0;
  default: return 1;
  }
}

int64_t reduced_extent(const Node& node) {
  Expr extent = 1;
  for (Expr axis : node.arguments[0].shape())
    extent = extent * node.operands[0]->type.sizes[axis.hint()];
  return extent.constant().value_or(kUnbounded);
}

/// For each value, whether inlining it would compute it more than once. Uses that meet again in one
/// pointwise formula count as one: in `x * sigmoid(x)`, `x` is not shared.
PerValue<bool> find_shared(const Graph& graph, const PerValue<std::vector<Node*>>& users) {
  PerValue<bool> shared(graph);
  PerValue<const Node*> formula(graph); // The node at which the value's formula ends.
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    for (const Value& value : (*it)->results) {
      for (Node* user : users[&value]) {
        const Node* end = user->op == Op::pointwise ? formula[user->result()] : user;
        shared[&value] |= (formula[&value] != nullptr && formula[&value] != end) ||
                          (is_view_like(*user) && shared[user->result()]);
        formula[&value] = end;
      }
      if (shared[&value]) formula[&value] = value.node;
    }
  }
  return shared;
}

InlineCost cost_of(const Node& node, const PerValue<bool>& stored,
                   const PerValue<InlineCost>& formulas) {
  InlineCost inlined;
  auto read = [&](const Value* value) {
    if (std::ranges::count(inlined.reads, value) == 0) inlined.reads.push_back(value);
  };
  for (const Value* operand : node.operands) {
    if (stored[operand]) {
      read(operand);
      continue;
    }
    const InlineCost& part = formulas[operand];
    inlined.cost += part.cost;
    inlined.divisions = std::max(inlined.divisions, part.divisions);
    std::ranges::for_each(part.reads, read);
  }
  inlined.cost = (inlined.cost + own_cost(node)) * (is_unrolled(node) ? reduced_extent(node) : 1);
  inlined.divisions += divides_positions(node) ? 1 : 0;
  return inlined;
}

bool is_broadcast(const Value& value, const PerValue<std::vector<Node*>>& users) {
  return std::any_of(users[&value].begin(), users[&value].end(), [&](Node* user) {
    bool spreads = (user->op == Op::view || user->op == Op::gather) &&
                   window_of(user->result()).valid == 1 &&
                   user->type().numel().hint() / 4 >= value.type.numel().hint();
    return spreads || (is_view_like(*user) && is_broadcast(*user->result(), users));
  });
}

bool reads_more_than_it_holds(const Value& value, const InlineCost& inlined) {
  double elements = static_cast<double>(value.type.numel().hint());
  double bytes = 0;
  for (const Value* read : inlined.reads) {
    bytes += std::min(static_cast<double>(read->type.numel().hint()), elements) *
             size_of(read->type.dtype);
  }
  return bytes > 1.4 * elements * size_of(value.type.dtype);
}

/// Whether storing it would move more bytes than all that it is computed from.
bool is_widened(const Value& value, const InlineCost& inlined) {
  return inlined.reads.size() == 1 &&
         size_of(inlined.reads[0]->type.dtype) < size_of(value.type.dtype);
}

/// The node that stands for the kernel of `node`. Reductions of one domain over the same axes will
/// share one.
const Node* kernel_of(const Node& node, std::vector<const Node*>& reductions) {
  if (node.op != Op::reduce) return &node;
  auto is_alike = [&](const Node* other) {
    return other->operands[0]->type.sizes == node.operands[0]->type.sizes &&
           other->arguments == node.arguments;
  };
  if (auto found = std::ranges::find_if(reductions, is_alike); found != reductions.end())
    return *found;
  return reductions.emplace_back(&node);
}

/// A shared value may read more bytes than it holds, and still be cheaper to compute again, because
/// each kernel that needs it reads most of those anyway. In the gradient of batch norm and ReLU,
/// both the sums and the result read `x` beside `where(f(x) > 0, g, 0)`.
bool is_read_anyway(const Value& value, const std::vector<const Node*>& readers,
                    const PerValue<InlineCost>& formulas) {
  std::vector<const Node*> reductions;
  std::unordered_map<const Node*, std::unordered_set<const Value*>> kernels;
  for (const Node* reader : readers) {
    if (reader->results.empty()) return false;
    const auto& reads = formulas[&reader->results[0]].reads;
    kernels[kernel_of(*reader, reductions)].insert(reads.begin(), reads.end());
  }
  return is_float(value.type.dtype) && !reductions.empty() &&
         std::ranges::all_of(kernels, [&](const auto& kernel) {
           InlineCost more = formulas[&value];
           std::erase_if(more.reads,
                         [&](const Value* read) { return kernel.second.contains(read); });
           return !reads_more_than_it_holds(value, more);
         });
}

} // namespace

bool is_unrolled(const Node& node) {
  return node.op == Op::reduce && reduced_extent(node) <= kLongestUnrolled;
}

bool scans_columns(const Node& scan) {
  constexpr int64_t kNarrowest = 8;
  Order inner = scan.results[0].order();
  inner.erase(inner.begin(), std::ranges::find(inner, scan_axis(scan)) + 1);
  return product(pick(scan.type().sizes, inner)).hint() >= kNarrowest;
}

bool is_view_like(const Node& node) {
  return node.op == Op::view ||
         (node.op == Op::pointwise && node.math == Math::convert &&
          size_of(node.type().dtype) > size_of(node.operands[0]->type.dtype));
}

PerValue<bool> choose_stored(const Graph& graph, const NodeSet* only) {
  PerValue<std::vector<Node*>> users(graph);
  for (const auto& node : graph.nodes()) {
    if (only != nullptr && !only->contains(node.get())) continue;
    for (const Value* operand : node->operands) users[operand].push_back(node.get());
  }
  PerValue<bool> shared = find_shared(graph, users);
  PerValue<bool> stored(graph);
  PerValue<InlineCost> formulas(graph); // Each value's, from the stored values before it.
  PerValue<std::vector<const Node*>> readers(graph);
  std::vector<const Value*> stored_for_bytes;
  for (const auto& node : graph.nodes()) {
    bool must = has_layout(node->op) || node->op == Op::scan ||
                (node->op == Op::reduce && !is_unrolled(*node));
    // The operands of a call are stored, and it may have thousands of them.
    InlineCost inlined =
        refers_to_operands(node->op) ? InlineCost() : cost_of(*node, stored, formulas);
    for (const Value& value : node->results) {
      bool is_free = node->operands.empty() || is_view_like(*node) || node->op == Op::upload;
      bool is_costly =
          inlined.cost > kCostOfKernel || inlined.reads.size() > kMostReads ||
          inlined.divisions > kMostDivisions ||
          (shared[&value] && inlined.cost > kCostToRepeat * (is_widened(value, inlined) ? 2 : 1)) ||
          (inlined.cost > kCostToBroadcast && is_broadcast(value, users));
      stored[&value] = must || (is_costly && !is_free);
      if (!stored[&value] && !is_free && shared[&value] &&
          reads_more_than_it_holds(value, inlined)) {
        stored[&value] = true;
        stored_for_bytes.push_back(&value);
      }
      formulas[&value] = inlined;
    }
    if (node->results.empty() || stored[&node->results[0]]) {
      for (const Value* read : inlined.reads) readers[read].push_back(node.get());
    }
  }
  // No two in a row are inlined again, so the bounds on a kernel's size hold within a factor.
  PerValue<bool> inlined_again(graph);
  for (const Value* value : stored_for_bytes) {
    if (std::ranges::any_of(formulas[value].reads,
                            [&](const Value* read) { return inlined_again[read]; }))
      continue;
    inlined_again[value] = is_read_anyway(*value, readers[value], formulas);
    stored[value] = !inlined_again[value];
  }
  return stored;
}

} // namespace hotpass
