// Nodes are appended as they stand, with no builder. Until `decompose` has run, two equal calls
// are two tensors, which must not come to share memory.

#include "passes/liveness.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

/// `model`, with the values that stand for its operands. It has no results yet.
Node translated(const Node& model, const PerValue<Value*>& values) {
  Node node = model.with({});
  for (const Value* operand : model.operands) {
    HOTPASS_CHECK(values[operand] != nullptr, "a ", model.op,
                  " node uses a value that its call does not give");
    node.operands.push_back(values[operand]);
  }
  return node;
}

/// Appends `node` as a part of `call`.
Node& append_within(Graph& graph, const Node& call, Node node, std::vector<Type> types) {
  if (!node.origin) node.origin = call.origin;
  node.marks.backward |= call.marks.backward;
  node.marks.recompute |= call.marks.recompute;
  return graph.append(std::move(node), std::move(types));
}

/// `value`, declared to have the layout of `type`, or an absent gradient if it is null. The clone
/// costs nothing once decomposed.
Value* conform(Graph& graph, const Node& call, Value* value, const Type& type) {
  if (!type.has_elements() || (value != nullptr && value->type == type)) return value;
  if (value == nullptr) return append_within(graph, call, {.op = Op::absent}, {type}).result();
  Node clone{.name = "aten.clone.default"};
  clone.arguments = {clone.refer(value), {}};
  return append_within(graph, call, std::move(clone), {type}).result();
}

/// The calls that are marked `effect` and have a backward, with those backwards.
NodeSet calls_with_backward(const Graph& graph) {
  NodeSet calls;
  for (const auto& node : graph.nodes()) {
    if (node->op != Op::call_backward || node->operands.empty()) continue;
    const Node* forward = node->operands[0]->node;
    if (forward->op == Op::call_forward && forward->marks.effect)
      calls.insert({forward, node.get()});
  }
  return calls;
}

/// One call of a function: what its values and symbols are in the caller.
class Instance {
public:
  Instance(const Graph& callee, Graph& caller, int number)
      : callee_(callee), caller_(caller), values_(callee),
        substitute_([this, number](const Atom& atom) -> std::optional<Expr> {
          if (atom.kind != Atom::symbol) return std::nullopt;
          // A symbol that no argument gives depends on data, and each call has its own.
          Expr own = Expr::symbol(str(atom.name, '.', number), atom.range.low, atom.hint);
          return symbols_.emplace(&atom, own).first->second;
        }) {}

  /// Copies the nodes of the direction that `call` names, and gives their results. Those that are
  /// not values are null.
  std::vector<Value*> run(const Node& call, const PerValue<Value*>& outer) {
    bool backward = call.op == Op::call_backward;
    HOTPASS_CHECK(!backward || callee_.is_joint(), '@', callee_.name, " has no backward");
    pass_arguments(call, outer, backward);
    std::vector<const Value*> diverted;
    for (int position : call.inplace) {
      HOTPASS_CHECK(!backward && position > 0, "only the arguments of a forward can be inplace");
      diverted.push_back(callee_.parameters().at(position - 1));
      written_[diverted.back()] = values_[diverted.back()];
    }
    PerValue<bool> late(callee_); // It belongs to backward, or a tangent reaches it.
    for (const auto& node : callee_.nodes()) {
      bool is_late = node->marks.backward ||
                     std::ranges::any_of(node->operands, [&](Value* v) { return late[v]; });
      for (const Value& value : node->results) late[&value] = is_late;
      if (is_late == backward && node->op != Op::parameter && node->op != Op::finish)
        copy(*node, call);
    }
    std::vector<Value*> results;
    for (const Argument& item : backward ? callee_.gradients() : callee_.outputs()) {
      const Value* value = callee_.finish().value(item);
      results.push_back(value != nullptr ? values_[value] : nullptr);
    }
    if (!backward) results.push_back(nullptr); // The token.
    for (const Value* parameter : diverted) results.push_back(written_[parameter]);
    return results;
  }

private:
  void pass_arguments(const Node& call, const PerValue<Value*>& outer, bool backward) {
    auto arguments = std::span(call.arguments).subspan(backward ? 2 : 1);
    std::vector<Value*> parameters = callee_.parameters();
    std::erase_if(parameters, [&](const Value* p) { return p->node->marks.backward != backward; });
    HOTPASS_CHECK(parameters.size() == arguments.size(), '@', callee_.name, " takes ",
                  parameters.size(), " arguments but gets ", arguments.size());
    for (size_t k = 0; k < arguments.size(); ++k) {
      const Value* operand = call.value(arguments[k]);
      values_[parameters[k]] = operand != nullptr ? outer[operand] : nullptr;
      if (!backward) bind_symbols(parameters[k], arguments[k]);
    }
    for (Value* parameter : parameters)
      values_[parameter] = conform(caller_, call, values_[parameter], substitute(parameter->type));
  }

  void bind_symbols(const Value* parameter, const Argument& argument) {
    auto bind = [&](Expr formal, Expr actual) {
      const Atom* atom = formal.atom();
      if (atom != nullptr && atom->kind == Atom::symbol) symbols_.emplace(atom, actual);
    };
    const Type& formal = parameter->type;
    if (formal.kind == Type::integer) return bind(formal.offset, argument.as<Expr>());
    if (formal.kind != Type::tensor || values_[parameter] == nullptr) return;
    const Type& actual = values_[parameter]->type;
    HOTPASS_CHECK(actual.rank() == formal.rank(), '@', callee_.name, " gets ", actual, " for ",
                  formal);
    for (int k = 0; k < formal.rank(); ++k) bind(formal.sizes[k], actual.sizes[k]);
    for (size_t k = 0; k < actual.strides.size(); ++k) bind(formal.strides[k], actual.strides[k]);
  }

  Type substitute(Type type) {
    for (Expr& size : type.sizes) size = substitute_(size);
    for (Expr& stride : type.strides) stride = substitute_(stride);
    type.offset = substitute_(type.offset);
    return type;
  }

  void copy(const Node& model, const Node& call) {
    Node node = translated(model, values_);
    auto written = written_.find(model.name == "aten.copy_.default" ? model.value(0) : nullptr);
    if (written != written_.end()) node.name = "aten.copy.default";
    for_each_leaf(node.arguments, [&](Argument& argument) {
      if (const auto* e = argument.get<Expr>()) argument = substitute_(*e);
    });
    std::vector<Type> types;
    types.reserve(model.results.size());
    for (const Value& value : model.results) types.push_back(substitute(value.type));
    Node& added = append_within(caller_, call, std::move(node), std::move(types));
    for (size_t k = 0; k < added.results.size(); ++k)
      values_[&model.results[k]] = &added.results[k];
    if (written != written_.end()) written->second = added.result();
  }

  const Graph& callee_;
  Graph& caller_;
  PerValue<Value*> values_;
  std::unordered_map<const Atom*, Expr> symbols_;
  Substitution substitute_;
  /// For each parameter whose writes the call takes as results, its new value.
  std::unordered_map<const Value*, Value*> written_;
};

/// The functions of a module, each with its own calls inlined.
class FlatFunctions {
public:
  explicit FlatFunctions(const Module& module) : module_(module) {}

  Graph flatten(std::string_view name);

  const Graph& operator[](const std::string& name) {
    auto [entry, is_new] = flat_.try_emplace(name);
    if (is_new) entry->second = flatten(name);
    HOTPASS_CHECK(entry->second.has_value(), '@', name, " calls itself");
    return *entry->second;
  }

private:
  const Module& module_;
  std::map<std::string, std::optional<Graph>> flat_;
};

class Inliner {
public:
  Inliner(const Graph& caller, FlatFunctions& functions)
      : functions_(functions), values_(caller), left_(calls_with_backward(caller)) {}

  void visit(const Node& node) {
    bool is_left = left_.contains(&node);
    if (!is_left && (node.op == Op::call_forward || node.op == Op::call_backward))
      return expand(node);
    std::vector<Type> types;
    types.reserve(node.results.size());
    for (const Value& value : node.results) types.push_back(value.type);
    Node copy = translated(node, values_);
    if (is_left) {
      copy.name = node.op == Op::call_forward ? kForwardHalf : kBackwardHalf;
      copy.op = Op::call;
      copy.marks.effect = true;
    }
    Node& added = graph.append(std::move(copy), std::move(types));
    for (size_t k = 0; k < added.results.size(); ++k) values_[&node.results[k]] = &added.results[k];
  }

  Graph graph;

private:
  Instance& instance_of(const Node& call) {
    if (call.op == Op::call_forward) {
      const Graph& callee = functions_[call.arguments[0].as<std::string>()];
      auto number = static_cast<int>(instances_.size());
      return instances_.try_emplace(&call, callee, graph, number).first->second;
    }
    const Value* token = call.arguments.size() > 1 ? call.value(1) : nullptr;
    HOTPASS_CHECK(token != nullptr && instances_.contains(token->node),
                  "call_backward needs the token of a call_forward");
    return instances_.at(token->node);
  }

  void expand(const Node& call) {
    std::vector<Value*> results = instance_of(call).run(call, values_);
    HOTPASS_CHECK(results.size() == call.results.size(), "a call has the wrong number of results");
    for (size_t k = 0; k < results.size(); ++k) {
      Value* value = conform(graph, call, results[k], call.results[k].type);
      // A checkpointed call ends here, whatever the nodes inside it are marked.
      if (results[k] != nullptr) value->node->marks.save |= call.marks.save;
      values_[&call.results[k]] = value;
    }
  }

  FlatFunctions& functions_;
  PerValue<Value*> values_;
  NodeSet left_;
  std::unordered_map<const Node*, Instance> instances_;
};

Graph FlatFunctions::flatten(std::string_view name) {
  const Graph& function = module_.function(name);
  Inliner inliner(function, *this);
  inliner.graph.name = function.name;
  for (const auto& node : function.nodes()) inliner.visit(*node);
  return std::move(inliner.graph);
}

} // namespace

Graph inline_calls(const Module& module, std::string_view name) {
  return FlatFunctions(module).flatten(name);
}

} // namespace hotpass
