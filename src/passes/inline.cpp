#include "ir/rewriter.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

/// One call of a function: what its values and symbols are in the caller.
class Instance {
public:
  Instance(const Graph& callee, Builder& builder, int number)
      : callee_(callee), builder_(builder), values_(callee),
        substitute_([this, number](const Atom& atom) -> std::optional<Expr> {
          if (atom.kind != Atom::symbol) return std::nullopt;
          // A symbol that no argument gives depends on data, and each call has its own.
          Expr own = Expr::symbol(str(atom.name, '.', number), atom.range.low, atom.hint);
          return symbols_.emplace(&atom, own).first->second;
        }) {}

  /// Copies the nodes of one direction. `arguments` are those of the call, after its name and
  /// token.
  std::vector<Argument> run(bool backward, const Node& call, const std::vector<Value*>& operands,
                            std::span<const Argument> arguments, Node& results) {
    std::vector<Value*> parameters = callee_.parameters();
    std::erase_if(parameters, [&](const Value* p) { return p->node->marks.backward != backward; });
    HOTPASS_CHECK(parameters.size() == arguments.size(), '@', callee_.name, " takes ",
                  parameters.size(), " arguments but gets ", arguments.size());
    for (size_t k = 0; k < arguments.size(); ++k) {
      const auto* operand = arguments[k].get<Argument::Operand>();
      values_[parameters[k]] = operand != nullptr ? operands[operand->index] : nullptr;
      if (!backward) bind_symbols(parameters[k], arguments[k]);
    }
    for (Value* parameter : parameters) {
      if (!parameter->type.has_elements()) continue;
      Type type = substitute(parameter->type);
      Value*& value = values_[parameter];
      value = value != nullptr ? conform(builder_, value, type)
                               : builder_.single({.op = Op::absent}, type);
    }
    PerValue<bool> late = backward_values();
    for (const auto& node : callee_.nodes()) {
      if (node->op == Op::parameter || node->op == Op::finish) continue;
      if (is_backward(*node, late) == backward) copy(*node, call);
    }
    std::vector<Argument> returned;
    for (const Argument& item : backward ? callee_.gradients() : callee_.outputs()) {
      const Value* value = callee_.finish().value(item);
      returned.push_back(value != nullptr ? results.refer(values_[value]) : Argument());
    }
    return returned;
  }

  /// `value`, declared to have the layout of `type`. The clone costs nothing once decomposed.
  static Value* conform(Builder& builder, Value* value, const Type& type) {
    if (value->type == type || !type.has_elements()) return value;
    Node clone{.name = "aten.clone.default"};
    clone.arguments = {clone.refer(value), {}};
    return builder.single(clone, type);
  }

private:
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

  static bool is_backward(const Node& node, const PerValue<bool>& late) {
    return node.marks.backward || std::any_of(node.operands.begin(), node.operands.end(),
                                              [&](Value* v) { return late[v]; });
  }

  /// The values that belong to backward, or that a tangent reaches.
  PerValue<bool> backward_values() const {
    PerValue<bool> late(callee_);
    for (const auto& node : callee_.nodes()) {
      for (const Value& value : node->results) late[&value] = is_backward(*node, late);
    }
    return late;
  }

  Type substitute(Type type) {
    for (Expr& size : type.sizes) size = substitute_(size);
    for (Expr& stride : type.strides) stride = substitute_(stride);
    type.offset = substitute_(type.offset);
    return type;
  }

  void copy(const Node& model, const Node& call) {
    Node node{model.op,      model.math,  model.name,   {}, model.arguments,
              model.inplace, model.marks, model.origin, {}};
    for (const Value* operand : model.operands) {
      HOTPASS_CHECK(values_[operand], "the forward of @", callee_.name,
                    " uses a value of its backward");
      node.operands.push_back(values_[operand]);
    }
    for_each_leaf(node.arguments, [&](Argument& argument) {
      if (const auto* e = argument.get<Expr>()) argument = substitute_(*e);
    });
    std::vector<Type> types;
    for (const Value& value : model.results) types.push_back(substitute(value.type));
    builder_.continue_from(call);
    Node& added = builder_.add(std::move(node), std::move(types));
    for (size_t k = 0; k < added.results.size(); ++k)
      values_[&model.results[k]] = &added.results[k];
  }

  const Graph& callee_;
  Builder& builder_;
  PerValue<Value*> values_;
  std::unordered_map<const Atom*, Expr> symbols_;
  Substitution substitute_;
};

} // namespace

Graph inline_calls(const Module& module) {
  std::unordered_map<const Node*, std::unique_ptr<Instance>> instances;
  return rewrite(module.function("main"), [&](Rewriter& out, const Node& call) {
    if (call.op != Op::call_forward && call.op != Op::call_backward) return false;
    bool backward = call.op == Op::call_backward;
    const Node* forward = &call;
    if (backward) {
      HOTPASS_CHECK(call.arguments.size() > 1 && call.value(1) &&
                        instances.contains(call.value(1)->node),
                    "call_backward needs the token of a call_forward");
      forward = call.value(1)->node;
    } else {
      const Graph& callee = module.function(call.arguments[0].as<std::string>());
      instances[forward] =
          std::make_unique<Instance>(callee, out, static_cast<int>(instances.size()));
    }
    Node holder;
    std::vector<Argument> results =
        instances[forward]->run(backward, call, out.operands_of(call),
                                std::span(call.arguments).subspan(backward ? 2 : 1), holder);
    HOTPASS_CHECK(results.size() + (backward ? 0 : 1) == call.results.size(),
                  "a call has the wrong number of results");
    for (size_t k = 0; k < results.size(); ++k) {
      const Value& declared = call.results[k];
      if (Value* value = holder.value(results[k])) {
        out[&declared] = Instance::conform(out, value, declared.type);
        // A checkpointed call ends here, whatever the nodes inside it are marked.
        out[&declared]->node->marks.save |= call.marks.save;
      } else if (declared.type.has_elements()) {
        out[&declared] = out.single({.op = Op::absent}, declared.type);
      }
    }
    return true;
  });
}

} // namespace hotpass
