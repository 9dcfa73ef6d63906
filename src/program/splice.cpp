#include "program/splice.h"

#include <ranges>

#include "ir/rewriter.h"
#include "ir/verify.h"
#include "partition/partition.h"
#include "passes/passes.h"
#include "passes/storage.h"

namespace hotpass {
namespace {

/// A smaller gradient is summed later, in one launch with the others of its shape.
constexpr int64_t kLeastFusedGradient = 1 << 20;
/// The same for one that a GEMM makes, where the sum can at best be an epilogue.
constexpr int64_t kLeastFusedMatmul = 32 << 20;

bool is_half_call(const Node& node) {
  return node.op == Op::call && (node.name == kForwardHalf || node.name == kBackwardHalf);
}

/// Appends the nodes of one graph to another as they stand.
class Copier {
public:
  Copier(const Graph& from, Graph& to) : to_(to), values_(from) {}

  Value*& operator[](const Value* old) { return values_[old]; }

  /// Puts a suffix on each symbol that `shared` lacks. Those depend on data, so each call of a
  /// function needs its own.
  void rename_symbols(const std::unordered_set<const Atom*>& shared, size_t suffix) {
    rename_.emplace([&shared, suffix](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind != Atom::symbol || shared.contains(&atom)) return std::nullopt;
      return Expr::symbol(str(atom.name, '.', suffix), atom.range.low, atom.hint);
    });
  }

  Node& copy(const Node& model) {
    Node node = model.with({});
    for (const Value* operand : model.operands) node.operands.push_back(values_[operand]);
    std::vector<Type> types;
    types.reserve(model.results.size());
    for (const Value& value : model.results) types.push_back(value.type);
    if (rename_) rename(node, types, *rename_);
    Node& added = to_.append(std::move(node), std::move(types));
    for (size_t k = 0; k < added.results.size(); ++k) {
      added.results[k].source_strides = model.results[k].source_strides;
      values_[&model.results[k]] = &added.results[k];
    }
    return added;
  }

private:
  static void rename(Node& node, std::vector<Type>& types, Substitution& renamed) {
    for_each_leaf(node.arguments, [&](Argument& argument) {
      if (const auto* e = argument.get<Expr>()) argument = renamed(*e);
      const auto* region = argument.get<Argument::Region>();
      if (region == nullptr) return;
      auto graph = std::make_shared<Graph>(region->graph->name);
      Copier copier(*region->graph, *graph);
      copier.rename_ = renamed;
      for (const auto& inner : region->graph->nodes()) copier.copy(*inner);
      argument = Argument::Region{std::move(graph)};
    });
    for (Type& type : types) {
      for (Expr& size : type.sizes) size = renamed(size);
      for (Expr& stride : type.strides) stride = renamed(stride);
      type.offset = renamed(type.offset);
    }
  }

  Graph& to_;
  PerValue<Value*> values_;
  std::optional<Substitution> rename_;
};

/// `backward`, with each tangent that the call gives as a constant folded into its users.
Graph with_constant_tangents(const Graph& backward, const Node& call) {
  std::unordered_map<const Value*, Scalar> numbers;
  size_t position = 2;
  for (const Value* parameter : backward.parameters()) {
    if (!parameter->node->marks.backward) continue;
    const Value* given = position < call.arguments.size() ? call.value(position++) : nullptr;
    HOTPASS_CHECK(given != nullptr, "a step must give each tangent");
    if (given->node->op != Op::buffer) continue;
    if (auto number = constant_of(given->node->operands[0])) numbers.emplace(parameter, *number);
  }
  return prune(rewrite(backward, [&](Rewriter& out, const Node& node) {
    if (node.op != Op::pointwise && node.op != Op::view) return false;
    std::vector<Value*> operands = out.operands_of(node);
    for (size_t k = 0; k < operands.size(); ++k) {
      const Type& type = operands[k]->type;
      if (auto found = numbers.find(node.operands[k]); found != numbers.end())
        operands[k] = out.constant(found->second, type.dtype, type.sizes, type.device);
    }
    out.replace(node, out.copy(node, operands));
    return true;
  }));
}

/// For each value, the position of the last node that will load it from memory.
PerValue<int> find_last_loads(const Graph& graph) {
  const PerValue<bool> stored = choose_stored(graph);
  PerValue<int> last(graph, -1);
  for (auto k = static_cast<int>(graph.nodes().size()) - 1; k-- > 0;) {
    const Node& node = *graph.nodes()[k];
    bool is_inlined =
        node.op == Op::alias || (node.results.size() == 1 && !stored[&node.results[0]]);
    int position = is_inlined ? last[&node.results[0]] : k;
    for (const Value* operand : node.operands) last[operand] = std::max(last[operand], position);
  }
  return last;
}

/// When a value of the step can be computed, if it depends on a gradient of the current backward.
struct Readiness {
  static constexpr int kNever = std::numeric_limits<int>::max();

  int position = -1;    ///< In that backward.
  bool can_fuse = true; ///< With the kernel that makes the gradient.
};

class Splicer {
public:
  Splicer(const Graph& step, const Module& module, const Options& options, const Observer& observe)
      : step_(step), module_(module), options_(options), observe_(observe), main_(step, graph),
        users_(users_of(step)) {
    for (const auto& node : step.nodes()) {
      for_each_expr(*node, [&](Expr e) {
        for_each_atom(e, [&](const Atom& atom) { symbols_.insert(&atom); });
      });
    }
    for (size_t k = 0; k < step.nodes().size(); ++k) {
      const Node& node = *step.nodes()[k];
      if (!is_half_call(node)) {
        emit(node);
      } else if (node.name == kForwardHalf) {
        forward(node);
      } else {
        backward(node, std::span(step.nodes()).subspan(k + 1));
      }
    }
  }

  Graph graph;

private:
  using Nodes = std::span<const std::unique_ptr<Node>>;

  /// A forward that waits for its backward.
  struct Pending {
    const Partition* halves = nullptr;
    size_t number = 0;
    std::vector<Value*> saved;
  };

  const Partition& halves_of(const std::string& name) {
    auto [entry, is_new] = halves_.try_emplace(name);
    if (!is_new) return entry->second;
    Observer observe;
    if (observe_)
      observe = [&](std::string_view pass, const Graph& g) { observe_(str(name, '-', pass), g); };
    Graph joint = optimize(module_, options_, observe, name);
    HOTPASS_CHECK(joint.is_joint(), '@', name, " has no backward");
    entry->second = partition(joint, options_);
    entry->second.forward = prune(entry->second.forward);
    entry->second.backward = prune(drop_absent(entry->second.backward));
    return entry->second;
  }

  /// Adds a node of the step, after those of its dependencies that are not there yet.
  void emit(const Node& wanted) {
    for (std::vector<const Node*> stack{&wanted}; !stack.empty();) {
      const Node* node = stack.back();
      size_t before = stack.size();
      for (const Value* operand : std::views::reverse(node->operands)) {
        if (main_[operand] == nullptr) stack.push_back(operand->node);
      }
      if (stack.size() > before) continue;
      if (emitted_.insert(node).second) main_.copy(*node);
      stack.pop_back();
    }
  }

  /// What a half gives to its caller is no longer seen by the user.
  static void copy_inside(Copier& copier, const Node& node) {
    if (node.op == Op::parameter || node.op == Op::finish) return;
    Node& added = copier.copy(node);
    if (added.op == Op::output) added.op = Op::buffer;
  }

  Copier copier_for(const Graph& half, size_t number) {
    Copier copier(half, graph);
    if (number > 0) copier.rename_symbols(symbols_, number);
    return copier;
  }

  void pass(Copier& copier, const Value* parameter, const Node& call, size_t position) {
    if (!parameter->type.has_elements()) return;
    const Value* given = call.value(position);
    HOTPASS_CHECK(given != nullptr && same_layout(given->type, parameter->type), '@',
                  call.arguments[0].as<std::string>(), " does not get ", parameter->type);
    copier[parameter] = main_[given];
  }

  void forward(const Node& call) {
    const Partition& halves = halves_of(call.arguments[0].as<std::string>());
    const Graph& half = halves.forward;
    const size_t outputs = half.outputs().size() - halves.saved_tensors - halves.saved_sizes;
    const std::vector<Value*> parameters = half.parameters();
    HOTPASS_CHECK(parameters.size() + 1 == call.arguments.size() &&
                      outputs + 1 == call.results.size(),
                  "a call has the wrong number of arguments or results");
    Pending& pending = pending_[&call] = {&halves, pending_.size(), {}};
    Copier copier = copier_for(half, pending.number);
    for (size_t k = 0; k < parameters.size(); ++k) pass(copier, parameters[k], call, k + 1);
    for (const auto& node : half.nodes()) copy_inside(copier, *node);
    for (size_t k = 0; k < outputs + halves.saved_tensors; ++k) {
      const Value* result = half.finish().value(half.outputs()[k]);
      HOTPASS_CHECK(result != nullptr, "a function that a step calls must return values");
      (k < outputs ? main_[&call.results[k]] : pending.saved.emplace_back()) = copier[result];
    }
  }

  void backward(const Node& call, Nodes rest) {
    const Node& forward = *call.operands[0]->node;
    const Pending& pending = pending_.at(&forward);
    const Graph half = with_constant_tangents(pending.halves->backward, call);
    HOTPASS_CHECK(half.outputs().size() == call.results.size() &&
                      call.results.size() < forward.arguments.size(),
                  "a call has the wrong number of results");
    Copier copier = copier_for(half, pending.number);
    const PerValue<int> last_loads = find_last_loads(half);
    std::unordered_map<const Value*, int> needed_until; // By the saved value's memory.
    const std::vector<Value*> all = half.parameters();
    auto parameters = std::span(all).subspan(pending.halves->saved_sizes);
    for (size_t k = 0; k < parameters.size(); ++k) {
      if (k >= pending.saved.size()) {
        pass(copier, parameters[k], call, 2 + k - pending.saved.size());
        continue;
      }
      int& until = needed_until[storage_of(copier[parameters[k]] = pending.saved[k])];
      until = std::max(until, last_loads[parameters[k]]);
    }

    // A gradient counts as ready once backward has also done with its weight. The update then
    // overwrites that in the kernel that computes it.
    std::unordered_map<const Node*, int> positions;
    for (const auto& node : half.nodes()) positions.emplace(node.get(), positions.size());
    PerValue<Readiness> readiness(step_);
    std::vector<std::vector<size_t>> gradients(half.nodes().size());
    for (size_t k = 0; k < call.results.size(); ++k) {
      Value* gradient = half.finish().value(half.outputs()[k]);
      const Value* weight = forward.value(k + 1);
      if (!call.results[k].type.has_elements() || weight == nullptr) continue;
      int made = gradient != nullptr ? positions[gradient->node] : 0;
      gradients[made].push_back(k);
      readiness[&call.results[k]] = {std::max(made, needed_until[storage_of(main_[weight])]),
                                     gradient != nullptr && is_worth_fusing(gradient)};
    }
    std::vector<std::vector<const Node*>> early = find_early(rest, readiness, half.nodes().size());

    for (size_t position = 0; position < half.nodes().size(); ++position) {
      copy_inside(copier, *half.nodes()[position]);
      for (size_t k : gradients[position]) {
        const Value* gradient = half.finish().value(half.outputs()[k]);
        main_[&call.results[k]] = gradient != nullptr
                                      ? copier[as_read_by(&call.results[k], gradient)]
                                      : zeros(call.results[k].type);
      }
      for (const Node* node : early[position]) emit(*node);
    }
  }

  static bool is_worth_fusing(Value* gradient) {
    const Node& output = *gradient->node;
    if (output.op != Op::output) return false;
    bool is_stored = has_layout(window_of(output.operands[0]).source->node->op);
    return gradient->type.bytes_hint() >= (is_stored ? kLeastFusedMatmul : kLeastFusedGradient);
  }

  /// A gradient that is a part of a merged matmul's result needs no copy, if only kernels read it.
  const Value* as_read_by(const Value* result, const Value* gradient) const {
    const Node& output = *gradient->node;
    const Value* part = output.op == Op::output ? output.operands[0] : gradient;
    bool is_in_place = part->node->op == Op::view && part->order() == gradient->order() &&
                       has_layout(part->node->operands[0]->node->op);
    auto is_generated = [](const Node* user) {
      return !has_layout(user->op) && user->op != Op::upload;
    };
    return is_in_place && std::ranges::all_of(users_[result], is_generated) ? part : gradient;
  }

  /// For each position in a backward, the later nodes of the step that are to come right after it.
  std::vector<std::vector<const Node*>> find_early(Nodes rest, PerValue<Readiness>& readiness,
                                                   size_t length) const {
    std::vector<std::vector<const Node*>> early(length);
    for (const auto& node : rest) {
      if (emitted_.contains(node.get()) || node->op == Op::finish) continue;
      Readiness own{node->is_pure() || node->op == Op::assign ? -1 : Readiness::kNever};
      for (const Value* operand : node->operands) {
        own.position = std::max(own.position, readiness[operand].position);
        own.can_fuse &= readiness[operand].can_fuse;
      }
      bool pays = node->op == Op::assign || node->op == Op::output ||
                  (node->op == Op::reduce && own.can_fuse);
      if (pays && own.position >= 0 && own.position != Readiness::kNever)
        early[own.position].push_back(node.get());
      if (own.position >= 0 && (has_layout(node->op) || node->op == Op::reduce))
        own.can_fuse = false;
      for (const Value& value : node->results) readiness[&value] = own;
    }
    return early;
  }

  Value* zeros(const Type& type) {
    Builder builder(graph);
    return builder.buffer(builder.constant(int64_t{0}, type.dtype, type.sizes, type.device), type);
  }

  const Graph& step_;
  const Module& module_;
  const Options& options_;
  const Observer& observe_;
  Copier main_;
  PerValue<std::vector<Node*>> users_;
  NodeSet emitted_;
  std::unordered_set<const Atom*> symbols_; ///< Those of the step.
  std::map<std::string, Partition> halves_;
  std::unordered_map<const Node*, Pending> pending_;
};

} // namespace

bool calls_halves(const Graph& step) {
  return std::ranges::any_of(step.nodes(), [](const auto& node) { return is_half_call(*node); });
}

Graph splice(const Graph& step, const Module& module, const Options& options,
             const Observer& observe) {
  Graph graph = std::move(Splicer(step, module, options, observe).graph);
  if (options.verify) verify(graph);
  if (observe) observe("splice", graph);
  return graph;
}

Graph without_dead_nodes(const Graph& graph) {
  const NodeSet live = live_nodes(graph);
  Graph result(graph.name);
  Copier copier(graph, result);
  for (const auto& node : graph.nodes()) {
    if (live.contains(node.get())) copier.copy(*node);
  }
  return result;
}

} // namespace hotpass
