#include <ranges>
#include <unordered_set>

#include "ops/scans.h"
#include "passes/passes.h"
#include "passes/unused_checks.h"
#include "templates/attention/written.h"

namespace hotpass {
namespace {

/// The values whose memory reaches a node that `reads`, as they are or through views.
PerValue<bool> find_read(const Graph& graph, const std::function<bool(const Node&)>& reads) {
  PerValue<bool> read(graph);
  for (const auto& node : std::views::reverse(graph.nodes())) {
    bool passes_on = reads(*node);
    for (const Value& result : node->results) passes_on |= node->marks.aliases && read[&result];
    for (const Value* operand : node->operands) read[operand] |= passes_on;
  }
  return read;
}

/// The values whose memory can be seen: they are returned, or read by stride.
PerValue<bool> find_exposed(const Graph& graph) {
  return find_read(graph, [](const Node& node) {
    return node.op == Op::finish || node.name.starts_with("aten.as_strided");
  });
}

/// The values whose memory backward reads.
PerValue<bool> find_saved(const Graph& graph) {
  return find_read(graph, [&](const Node& node) {
    return graph.is_joint() && node.op != Op::finish &&
           (node.marks.backward || node.marks.recompute);
  });
}

/// The values whose elements some node of the graph reads. Returning a value does not read it.
PerValue<bool> find_consumed(const Graph& graph) {
  return find_read(graph, [](const Node& node) {
    return node.op != Op::finish && (!node.marks.aliases || node.has_effect());
  });
}

/// The position of `non_blocking`, if it is set and `call` copies from a GPU to the host.
std::optional<size_t> asynchronous_download(const Node& call) {
  size_t source = call.name == "aten.copy.default" ? 1 : 0;
  size_t flag = source == 1 ? 2 : 5;
  bool downloads = (source == 1 || call.name == "aten._to_copy.default") &&
                   flag < call.arguments.size() && call.arguments[flag] == Argument(true) &&
                   !call.type().device.is_cuda() && call.value(source) != nullptr &&
                   (call.value(source)->type.device.is_cuda() || !call.type().has_elements());
  return downloads ? std::optional(flag) : std::nullopt;
}

class DecomposePass {
public:
  DecomposePass(const Graph& from, Graph& to, const Options& options)
      : out_(from, to, options), exposed_(find_exposed(from)), saved_(find_saved(from)),
        consumed_(find_consumed(from)) {
    if (options.uses(Optimization::written_attention)) attention_.emplace(from);
  }

  void visit(const Node& node) {
    out_.continue_from(node);
    // A tangent may have a size that only forward will find out.
    bool binds = !(node.op == Op::parameter && node.marks.backward) && introduces_symbol(node);
    if (node.op == Op::finish) return finish(node);
    if (node.op != Op::call) return out_.keep(node);
    if (node.marks.backward || node.marks.recompute) mark_saved_parameters(node);
    if (attention_ && attention_->replace(out_, node)) return;
    if (!binds && assign(node)) return;
    // As a call with no effect, it would be dropped.
    HOTPASS_CHECK(node.name != "aten.copy_.default" || node.marks.effect,
                  "copy_ must write a tensor into a parameter on the same device, in ",
                  *node.origin);
    std::optional<std::string> refusal = apply_rule(node, binds);
    if (!refusal) return keep_snapshot(node);

    std::vector<Value*> operands;
    // The call's results may be its operands, so those must share memory as they do in eager.
    for (const Value* operand : node.operands)
      operands.push_back(node.marks.aliases ? result(operand) : out_.placed(operand));
    out_.continue_from(node);
    Node call = node.with(operands);
    call.marks.effect |= binds; // Sizes further on depend on it.
    call.origin =
        std::make_shared<const Origin>(Origin{node.origin->op, node.origin->line, *refusal});
    rebase_offset(node, call);
    order_transfer(node, call);
    if (!node.origin->fallback.empty()) call.name = node.origin->fallback;
    if (node.name == kAssociativeScan) call.arguments.pop_back(); // Its fallback has the combiner.
    std::vector<Type> types;
    for (const Value& result : node.results) {
      types.push_back(result.type);
      if (result.type.has_elements()) types.back().offset = 0;
    }
    Node& added = out_.add(std::move(call), std::move(types));
    for (size_t k = 0; k < node.results.size(); ++k) out_[&node.results[k]] = &added.results[k];
  }

private:
  /// Marks the parameters that eager saves too, which the user may therefore not overwrite. This
  /// cannot be told later, once equal nodes of forward and backward have been merged.
  void mark_saved_parameters(const Node& reader) {
    for (const Value* operand : reader.operands) {
      const Value* owner = out_.root(operand);
      if (owner->node->op == Op::parameter) out_[owner]->node->marks.save = true;
    }
  }

  /// A clone is normally free, as it changes no element. But a user who saves `x.clone()` for
  /// backward may overwrite `x` meanwhile, so that clone stays a copy. Torch's own clones, as in
  /// `reshape`, are told apart by their memory format argument.
  void keep_snapshot(const Node& node) {
    if (node.name != "aten.clone.default" || !node.arguments.back().is_none() ||
        node.marks.backward || !saved_[&node.results[0]]) {
      return;
    }
    const Value* clone = &node.results[0];
    if (window_of(out_[clone]).source->node->op == Op::parameter)
      out_[clone] = output(clone, clone->type);
  }

  bool introduces_symbol(const Node& node) {
    bool found = false;
    for_each_expr(node, [&](Expr e) {
      if (!seen_.insert(e).second) return;
      for_each_atom(e, [&](const Atom& atom) {
        if (atom.kind == Atom::symbol) found |= symbols_.insert(&atom).second;
      });
    });
    return found;
  }

  /// A parameter may lie anywhere in its storage, so an explicit storage offset is passed on as a
  /// distance from the tensor that it comes with.
  static void rebase_offset(const Node& old, Node& call) {
    if (!old.name.starts_with("aten.as_strided") || old.arguments.back().get<Expr>() == nullptr)
      return;
    call.name.replace(0, std::string_view("aten").size(), "relative");
    call.arguments.back() = old.arguments.back().as<Expr>() - old.value(0)->type.offset;
  }

  /// The result of an asynchronous copy to the host holds nothing until the caller has waited for
  /// it. So if the graph reads it, the copy blocks. Else it is an effect: two equal ones would be
  /// merged, and the second result made as a copy of the first.
  void order_transfer(const Node& old, Node& call) const {
    std::optional<size_t> flag = asynchronous_download(old);
    if (flag && (consumed_[&old.results[0]] || old.marks.backward)) {
      call.arguments[*flag] = false;
    } else if (flag) {
      call.marks.effect = true;
    }
  }

  /// Gives nothing if a rule took the call. Else why its rule refused, or "" if it has none.
  std::optional<std::string> apply_rule(const Node& node, bool binds) {
    const Rule scan{[this](const Call& call) {
      const Graph& combiner = *call.node.arguments.back().as<Argument::Region>().graph;
      return associative_scan(call, prune(decompose(combiner, out_.options)));
    }};
    const Rule* rule = node.name == kAssociativeScan ? &scan : operators().find(node.name);
    if (rule == nullptr || !node.origin->refusal.empty()) return node.origin->refusal;
    if (binds) return "the size of its result depends on data";
    if (node.marks.random && node.marks.effect) return "it must draw the numbers that eager would";
    if (!node.inplace.empty()) return "it writes into an argument";
    // A buffer has one dtype, so the rule makes a copy. That is only right if no one can tell.
    if (node.name == "aten.view.dtype" && exposed_[&node.results[0]])
      return "the memory that it shares can be seen";
    Results results;
    try {
      results = decompose(*rule, Call(out_, node));
    } catch (const Error& error) {
      return error.what();
    }
    for (size_t k = 0; k < results.size(); ++k) {
      out_[&node.results[k]] = results[k].value();
      if (rule->is_view) out_.root(&node.results[k]) = out_.root(node.value(0));
      if (node.marks.save && results[k])
        window_of(results[k].value()).source->node->marks.save = true;
    }
    return std::nullopt;
  }

  /// A `copy_` into a parameter.
  bool assign(const Node& node) {
    if (node.name != "aten.copy_.default" || node.arguments.size() < 2) return false;
    const Value* target = node.value(0);
    const Value* source = node.value(1);
    if (target == nullptr || source == nullptr || out_.root(target)->node->op != Op::parameter ||
        target->type.kind != Type::tensor || source->type.kind != Type::tensor ||
        source->type.device != target->type.device) {
      return false;
    }
    Value* value =
        Tensor(out_, out_[source]).to(target->type.dtype).broadcast(target->type.sizes).value();
    out_.add({.op = Op::assign, .operands = {out_.placed(target), value}}, {});
    for (const Value& result : node.results) {
      out_[&result] = value;
      assigned_[&result] = target;
    }
    return true;
  }

  /// Results that share memory in eager share it here, and no others do.
  Value* result(const Value* old) {
    if (auto found = assigned_.find(old); found != assigned_.end()) old = found->second;
    const Value* owner = out_.root(old);
    const Node& maker = *owner->node;
    if (old->type.kind != Type::tensor || maker.op == Op::parameter || maker.op == Op::held ||
        (maker.marks.aliases && out_[owner]->node->op == Op::call)) {
      return out_.placed(old);
    }
    Value*& memory = outputs_[owner];
    Type whole = owner->type;
    whole.offset = 0;
    if (memory == nullptr) memory = output(owner, whole);
    Type type = old->type;
    type.offset = type.offset - owner->type.offset;
    return out_.alias(memory, type);
  }

  /// Returning `y, y.detach()` must give two tensor objects, as only one of them has a gradient.
  Value* distinct_result(const Value* old) {
    Value* value = result(old);
    while (old->type.kind == Type::tensor && returned_.emplace(value, old).first->second != old) {
      Node detach{.name = "aten.detach.default", .marks = {.aliases = true}};
      detach.arguments = {detach.refer(value)};
      Type type = value->type;
      type.offset = 0;
      out_.continue_from(*old->node);
      value = out_.single(std::move(detach), type);
    }
    return value;
  }

  /// Autograd may keep a gradient as `.grad` and add to it, so each gets dense memory of its own.
  Value* gradient(const Value* old) {
    return old->type.kind == Type::tensor ? output(old, dense(old->type, order_of(old->type)))
                                          : out_.placed(old);
  }

  Value* output(const Value* old, const Type& type) {
    out_.continue_from(*old->node);
    return out_.single({.op = Op::output, .operands = {out_[old]}}, type);
  }

  void finish(const Node& node) {
    Node finish{.op = Op::finish, .arguments = node.arguments};
    for (size_t list = 0; list < finish.arguments.size(); ++list) {
      for (Argument& item : std::get<Argument::List>(finish.arguments[list].value)) {
        const Value* old = node.value(item);
        if (old == nullptr) continue;
        item = finish.refer(old->type.kind == Type::none ? nullptr
                            : list == 0                  ? distinct_result(old)
                                                         : gradient(old));
      }
    }
    out_.continue_from(node);
    out_.add(std::move(finish), {});
  }

  Decomposer out_;
  PerValue<bool> exposed_, saved_, consumed_;
  std::optional<WrittenAttention> attention_;
  std::unordered_set<Expr> seen_;
  std::unordered_set<const Atom*> symbols_;
  std::unordered_map<const Value*, Value*> outputs_;
  std::unordered_map<const Value*, const Value*> assigned_;
  std::unordered_map<const Value*, const Value*> returned_;
};

} // namespace

Graph decompose(const Graph& graph, const Options& options) {
  Graph result(graph.name);
  DecomposePass pass(graph, result, options);
  for (const auto& node : graph.nodes()) pass.visit(*node);
  return keep_unused_checks(std::move(result));
}

} // namespace hotpass
