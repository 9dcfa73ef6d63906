#include "partition/partition.h"

#include <ranges>
#include <utility>

#include "ir/convolution.h"
#include "ir/rewriter.h"
#include "ir/template_call.h"
#include "partition/checkpoints.h"
#include "partition/epilogues.h"
#include "partition/segments.h"
#include "partition/weights.h"
#include "passes/storage.h"
#include "support/min_cut.h"

namespace hotpass {
namespace {

constexpr int64_t kNever = MinCut::kInfinite;
constexpr int64_t kMostBytes = int64_t{1} << 40;
constexpr int64_t kLaunchBytes = 4 << 20; // What could be moved in the time of a launch.
/// A larger output, such as the logits, is saved as it is. Autograd raises if it is then changed.
constexpr int64_t kLargestCopiedOutput = 16 << 20;
constexpr int64_t kCheckpointPenalty = 1024; // Saving what the user asked to have recomputed.

constexpr int64_t kGeneratorBytes = 16 << 10; // Saving the state from which a draw is repeated.
constexpr int64_t kMultiplyAddsPerByte = 100; // That a GPU does in the time it moves one.

/// The work of a heavy node, as the bytes that could be moved in its time. A call to anything but
/// ATen or a template might not give the same twice.
int64_t heavy_work(const Node& node) {
  if (node.op == Op::call && !node.name.starts_with("aten.") && !is_template_call(node))
    return kNever;
  int64_t work = 0;
  for (const Value* operand : node.operands)
    work += std::min(operand->type.bytes_hint(), kMostBytes);
  Expr multiply_adds = 0;
  if (node.op == Op::matmul || node.op == Op::scaled_matmul || node.op == Op::grouped_matmul ||
      node.name == "aten._grouped_mm.default") {
    multiply_adds = node.type().numel() * node.value(0)->type.sizes.back();
  } else if (node.op == Op::attention || node.name.starts_with("aten._scaled_dot_product")) {
    multiply_adds = 2 * node.value(0)->type.numel() * node.value(1)->type.sizes.end()[-2];
  } else if (is_convolution(node.op)) {
    multiply_adds = Convolution::of(node).multiply_adds();
  } else if (node.name == "aten.convolution.default") {
    // Each element on the side of the weight's first axis meets one whole filter.
    const Shape& weight = node.value(1)->type.sizes;
    const Type& side = node.arguments[6] == Argument(true) ? node.value(0)->type : node.type();
    multiply_adds = side.numel() * product({weight.begin() + 1, weight.end()});
  } else if (node.op == Op::call) {
    work *= 8; // A guess.
  }
  return std::min(work + multiply_adds.hint() / kMultiplyAddsPerByte, kMostBytes);
}

bool may_be_tensor(const Type& type) {
  return type.kind == Type::tensor || type.kind == Type::object;
}

const Value* owner_of(const Value* value) {
  while (is_view_like(*value->node) || value->node->op == Op::alias)
    value = value->node->operands[0];
  return value;
}

/// The nodes of forward, and the transposed copies of its float8 buffers. Though only backward
/// reads those, they cost least in the kernel that writes the buffer.
NodeSet with_float8_transposes(const Graph& joint, NodeSet forward) {
  for (const auto& node : joint.nodes()) {
    if (node->op != Op::buffer || !is_float8(node->type().dtype) || node->marks.backward) continue;
    const Node* view = node->operands[0]->node;
    const Node* source = window_of(node->operands[0]).source->node;
    if (source->op == Op::buffer && forward.contains(source)) forward.insert({view, node.get()});
  }
  return forward;
}

class Partitioner {
public:
  Partitioner(const Graph& joint, const Options& options, const Prices& prices)
      : joint_(joint), prices_(prices),
        forward_(with_float8_transposes(joint, forward_nodes(joint))),
        stored_(choose_stored(joint, &forward_)),
        unwritten_(find_unwritten_products(joint, forward_, options)),
        rewritten_(find_rewritten_activations(joint, forward_, options)),
        unsafe_(find_unsafe_values()),
        crosses_(prices.early > 0 ? find_crossings(joint, forward_, stored_)
                                  : PerValue<bool>(joint)),
        checkpointed_(find_checkpointed(joint)), decoding_(find_decoding(joint)), saved_(joint) {}

  Partition run() {
    cut();
    Partition result;
    std::vector<const Value*> saved;
    std::vector<const Node*> order = backward_order(saved);
    Shape symbols = symbols_for(order, saved);
    std::ranges::copy_if(order, std::back_inserter(repeated_),
                         [&](const Node* node) { return node->marks.random && in_forward(*node); });
    build_backward(result.backward, order, saved, symbols,
                   build_forward(result.forward, saved, symbols));
    result.saved_tensors = saved.size() + repeated_.size();
    result.saved_sizes = symbols.size();
    return result;
  }

private:
  bool in_forward(const Node& node) const { return forward_.contains(&node); }

  bool needs_copy(const Value& value) const {
    return unsafe_[&value] && value.type.kind != Type::object;
  }

  /// Values that may hold something else by the time backward runs: parameters that forward writes,
  /// and the parameters and outputs that eager does not save, which the user is free to change.
  PerValue<bool> find_unsafe_values() const {
    PerValue<bool> unsafe(joint_);
    for (const Node* node : forward_) {
      if (node->op == Op::parameter)
        unsafe[&node->results[0]] = may_be_tensor(node->type()) && !node->marks.save;
      if (node->op != Op::output || node->type().bytes_hint() > kLargestCopiedOutput) continue;
      unsafe[&node->results[0]] = true;
      // An output takes over the memory of its source where it can.
      const Value* source = storage_of(window_of(node->operands[0]).source);
      unsafe[source] |= stored_[source] && source->node->op != Op::parameter;
    }
    spread_to_views(unsafe);
    // Backward's own views and casts of a saved tensor may have been merged with those of forward.
    for (const auto& node : joint_.nodes()) {
      if (in_forward(*node) || node->op == Op::finish) continue;
      for (Value* operand : node->operands) unsafe[owner_of(operand)] = false;
    }
    PerValue<bool> written(joint_);
    for (const Node* node : forward_) {
      if (node->op == Op::assign) written[owner_of(node->operands[0])] = true;
    }
    spread_to_views(written);
    for (const Node* node : forward_) {
      for (const Value& value : node->results)
        unsafe[&value] |= written[&value] && value.type.kind == Type::tensor;
    }
    return unsafe;
  }

  /// Marks the views that torch makes of the marked values.
  void spread_to_views(PerValue<bool>& marked) const {
    for (const auto& node : joint_.nodes()) {
      if (!node->marks.aliases ||
          std::ranges::none_of(node->operands, [&](Value* v) { return marked[storage_of(v)]; }))
        continue;
      for (const Value& value : node->results) marked[&value] = may_be_tensor(value.type);
    }
  }

  static int64_t bytes(const Value& value) {
    return std::clamp<int64_t>(value.type.bytes_hint(), 1, kMostBytes);
  }

  /// In bytes moved: a read, and a write too unless forward stores the value anyway.
  int64_t saving_cost(const Value& value, int64_t price, int64_t penalty) const {
    const Node& node = *value.node;
    if (node.op == Op::alias || node.op == Op::upload || node.op == Op::constant ||
        node.op == Op::index)
      return kNever;
    if (needs_copy(value)) return (3 + price) * bytes(value) + kLaunchBytes;
    if (unsafe_[&value]) return kMostBytes; // An object has no copy, so it is the last resort.
    bool is_held_anyway = node.op == Op::parameter || node.op == Op::held || node.op == Op::output;
    const bool is_written = stored_[&value] && !unwritten_[&value];
    return bytes(value) * ((is_written ? 1 : 2) * penalty + (is_held_anyway ? 0 : price));
  }

  int64_t recomputing_cost(const Value& value, int64_t price) const {
    const Node& node = *value.node;
    if (node.op == Op::parameter || node.op == Op::output || node.has_effect()) return kNever;
    bool is_checkpointed = checkpointed_[&value] != Checkpoint::outside;
    if (!node.is_pure()) return is_checkpointed && can_repeat(node) ? kGeneratorBytes : kNever;
    if (node.op == Op::alias || node.op == Op::held || node.operands.empty()) return 0;
    if (node.marks.save && node.op != Op::view && node.op != Op::upload) return kNever;
    if (is_checkpointed || node.marks.recompute || decoding_.contains(&node)) return 0;
    if (crosses_[&value]) return kNever;
    if (is_heavy(node))
      return price == 0 ? kNever : std::min(heavy_work(node) + 2 * bytes(value), kNever);
    if (!stored_[&value]) return 0;
    // If the write is hidden, only the read is left, as for a saved value. The tie goes to memory.
    return rewritten_[&value] ? bytes(value) - 1 : 2 * bytes(value);
  }

  /// Each value of forward is two vertices. What ends up on the sink's side is in backward:
  ///
  ///     source --recomputing cost--> computed(v) --saving cost--> available(v)
  ///
  /// Infinite edges lead from `available(v)` to `computed(u)` for each user u of v, and to the sink
  /// if backward reads v. So every value that backward needs is either saved or recomputed.
  ///
  /// A checkpointed region is recomputed for its own sake only. Were `x + region(x)` recomputed
  /// through the region, backward would start by running all layers again, and hold all that they
  /// make. So for a user outside of it, a result of the region is a third vertex, `exported(v)`,
  /// which can only be saved.
  void cut() {
    auto computed = [](const Value* value) { return 2 + 3 * value->id; };
    auto available = [](const Value* value) { return 3 + 3 * value->id; };
    auto exported = [](const Value* value) { return 4 + 3 * value->id; };
    MinCut network(2 + 3 * joint_.value_count());
    PerValue<bool> is_exported(joint_);
    auto needed = [&](const Value* value) {
      if (value != nullptr && in_forward(*value->node))
        network.add_edge(available(value), MinCut::kSink, kNever);
    };
    for (const Argument& gradient : joint_.gradients()) needed(joint_.finish().value(gradient));
    double early_nodes = prices_.early_share * static_cast<double>(forward_.size());
    for (const auto& node : joint_.nodes()) {
      if (node->op == Op::finish) continue;
      if (!in_forward(*node)) {
        for (const Value* operand : node->operands) needed(operand);
        continue;
      }
      int64_t price = early_nodes-- > 0 ? prices_.early : prices_.late;
      for (const Value& value : node->results) {
        network.add_edge(MinCut::kSource, computed(&value), recomputing_cost(value, price));
        bool is_outside = checkpointed_[&value] == Checkpoint::outside;
        network.add_edge(computed(&value), available(&value),
                         saving_cost(value, price, is_outside ? 1 : kCheckpointPenalty));
        for (const Value* operand : node->operands) {
          const Value* owner = owner_of(operand);
          bool exports =
              is_outside && !is_heavy(*node) && checkpointed_[owner] == Checkpoint::heavy;
          if (exports && !std::exchange(is_exported[owner], true))
            network.add_edge(MinCut::kSource, exported(owner), saving_cost(*owner, price, 1));
          network.add_edge(exports ? exported(owner) : available(operand), computed(&value),
                           kNever);
        }
      }
    }
    std::vector<bool> stays = network.solve();
    for (const Node* node : forward_) {
      for (const Value& value : node->results) {
        const Value* owner = owner_of(&value);
        bool is_saved_for_export = is_exported[owner] && !stays[exported(owner)];
        saved_[&value] = is_saved_for_export ? owner == &value : stays[computed(&value)];
      }
    }
  }

  /// The nodes of backward. Whatever does not wait for a tangent comes just before its first user,
  /// so that it is alive no longer than it must be.
  std::vector<const Node*> backward_order(std::vector<const Value*>& saved) const {
    std::vector<const Node*> order;
    NodeSet placed;
    PerValue<bool> listed(joint_);
    PerValue<bool> waits(joint_);
    auto need = [&](const Value* wanted) {
      for (std::vector<const Value*> stack{wanted}; !stack.empty();) {
        const Value* value = stack.back();
        const Node* node = value->node;
        if (saved_[value] && !std::exchange(listed[value], true)) saved.push_back(value);
        if (saved_[value] || placed.contains(node)) {
          stack.pop_back();
          continue;
        }
        size_t before = stack.size();
        for (auto it = node->operands.rbegin(); it != node->operands.rend(); ++it) {
          if (saved_[*it] ? !listed[*it] : !placed.contains((*it)->node)) stack.push_back(*it);
        }
        if (stack.size() == before && placed.insert(node).second) order.push_back(node);
      }
    };
    for (const auto& node : joint_.nodes()) {
      if (in_forward(*node) || node->op == Op::finish) continue;
      bool is_due = node->op == Op::parameter || !node->is_pure() ||
                    std::any_of(node->operands.begin(), node->operands.end(),
                                [&](Value* v) { return waits[v]; });
      if (!is_due) continue;
      for (const Value& value : node->results) waits[&value] = true;
      for (const Value* operand : node->operands) need(operand);
      placed.insert(node.get());
      order.push_back(node.get());
    }
    for (const Argument& gradient : joint_.gradients()) {
      if (const Value* value = joint_.finish().value(gradient)) need(value);
    }
    return order;
  }

  /// The symbols that backward uses and forward knows.
  Shape symbols_for(const std::vector<const Node*>& backward,
                    const std::vector<const Value*>& saved) const {
    auto collect = [](const auto& nodes, const auto& note) {
      std::unordered_set<Expr> seen;
      for (const Node* node : nodes) {
        for_each_expr(*node, [&](Expr e) {
          if (!seen.insert(e).second) return;
          for_each_atom(e, [&](const Atom& atom) {
            if (atom.kind == Atom::symbol) note(Expr(atom));
          });
        });
      }
    };
    std::unordered_set<Expr> known;
    collect(forward_, [&](Expr symbol) { known.insert(symbol); });
    std::vector<const Node*> nodes = backward;
    for (const Value* value : saved) nodes.push_back(value->node);
    nodes.push_back(&joint_.finish()); // The gradient of a tensor subclass comes with its sizes.
    Shape symbols;
    collect(nodes, [&](Expr symbol) {
      if (known.erase(symbol) != 0) symbols.push_back(symbol);
    });
    return symbols;
  }

  /// Returns the types in which the values are saved.
  std::vector<Type> build_forward(Graph& graph, const std::vector<const Value*>& saved,
                                  const Shape& symbols) const {
    Rewriter out(joint_, graph);
    PerValue<bool> wanted(joint_);
    for (const Value* value : saved) wanted[value] = true;
    PerValue<bool> has_alias(joint_); // Which counts on its strides, even in a copy.
    for (const auto& node : joint_.nodes()) {
      if (node->op == Op::alias) has_alias[node->operands[0]] = true;
    }
    PerValue<Value*> kept(joint_);
    auto keep = [&](const Value& old) {
      Value* value = out[&old];
      Type type = has_layout(value->node->op) && (!needs_copy(old) || has_alias[&old])
                      ? value->type
                      : dense(value->type, value->order());
      if (type.kind == Type::real) type.kind = Type::tensor;
      kept[&old] = needs_copy(old) ? out.single({.op = Op::output, .operands = {value}}, type)
                                   : out.buffer(value, type);
    };
    std::unordered_map<const Node*, Value*> states;
    for (const Node* node : repeated_) states[node] = nullptr;
    std::vector<const Value*> pending; // Parameters come first, so their copies wait.
    for (const auto& node : joint_.nodes()) {
      if (node->op != Op::parameter) {
        for (const Value* value : std::exchange(pending, {})) keep(*value);
      }
      if (!in_forward(*node)) continue;
      if (states.contains(node.get())) states[node.get()] = record_generators(out, *node);
      out.keep(*node);
      for (const Value& value : node->results) {
        if (wanted[&value]) pending.push_back(&value);
      }
    }
    Node finish{.op = Op::finish};
    Argument::List results = carry(finish, joint_.outputs(), out);
    std::vector<Type> types;
    for (const Value* value : saved) {
      results.push_back(finish.refer(kept[value]));
      types.push_back(kept[value]->type);
    }
    for (const Node* node : repeated_) results.push_back(finish.refer(states[node]));
    results.insert(results.end(), symbols.begin(), symbols.end());
    finish.arguments.emplace_back(std::move(results));
    out.add(std::move(finish), {});
    return types;
  }

  void build_backward(Graph& graph, const std::vector<const Node*>& order,
                      const std::vector<const Value*>& saved, const Shape& symbols,
                      const std::vector<Type>& types) const {
    Rewriter out(joint_, graph);
    for (Expr symbol : symbols)
      out.single({.op = Op::parameter}, {.kind = Type::integer, .offset = symbol});
    for (size_t k = 0; k < saved.size(); ++k)
      out[saved[k]] = out.single({.op = Op::parameter}, types[k]);
    std::unordered_map<const Node*, Value*> states;
    for (const Node* node : repeated_)
      states[node] = out.single({.op = Op::parameter}, {.kind = Type::object});
    for (const Node* node : order) {
      if (node->op == Op::parameter) out.keep(*node);
    }
    for (const Value* value : saved) {
      if (value->type.kind == Type::real) out[value] = out.alias(out[value], value->type);
    }
    for (const Node* node : order) {
      if (node->op == Op::parameter) continue;
      std::vector<Value*> results = states.contains(node)
                                        ? repeat(out, *node, out.operands_of(*node), states[node])
                                        : out.copy(*node, out.operands_of(*node));
      for (size_t k = 0; k < results.size(); ++k) {
        if (out[&node->results[k]] == nullptr) out[&node->results[k]] = results[k];
      }
    }
    Node finish{.op = Op::finish};
    finish.arguments.emplace_back(carry(finish, joint_.gradients(), out));
    out.add(std::move(finish), {});
  }

  /// A list of the joint graph's results, as arguments of another `finish`.
  Argument::List carry(Node& finish, Argument::List items, Rewriter& out) const {
    for (Argument& item : items) {
      if (const Value* old = joint_.finish().value(item)) item = finish.refer(out[old]);
    }
    return items;
  }

  const Graph& joint_;
  Prices prices_;
  NodeSet forward_;
  PerValue<bool> stored_;
  PerValue<bool> unwritten_, rewritten_; ///< By epilogues.
  PerValue<bool> unsafe_;
  PerValue<bool> crosses_;
  PerValue<Checkpoint> checkpointed_;
  NodeSet decoding_;
  PerValue<bool> saved_; ///< Whether backward, if it needs the value, gets it from forward.
  std::vector<const Node*> repeated_; ///< The calls marked `random` that backward runs again.
};

} // namespace

Partition partition(const Graph& joint, const Options& options, const Prices& prices) {
  return Partitioner(joint, options, prices).run();
}

} // namespace hotpass
