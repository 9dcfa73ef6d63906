// Chooses who runs each attention: our kernel for Hopper or for the CPU, or one of ATen's.

#include "templates/attention/lower.h"
#include "ir/attention.h"
#include "ir/rewriter.h"
#include "ops/matmul.h"
#include "passes/placement.h"
#include "templates/attention/masks.h"

namespace hotpass {
namespace {

using A = AttentionArgument;

enum class Executor : uint8_t { ours, flash, efficient, cpu };

/// One attention, forward and backward.
struct Plan {
  Executor executor = Executor::cpu;
  MaskStructure mask;
  Tensor q, k, v;
  Value* bias = nullptr; ///< What is left of the mask, for ATen.
  Expr group = 1;        ///< How many query heads share each head of `k` and `v`.
  Node* forward = nullptr;
};

/// If `x` repeats each head of another tensor, how many times. Else 1.
Expr repeats_of(Tensor x) {
  Expr group = 1;
  Window window = window_of(x.value());
  Expr head = coordinates(x.sizes())[1];
  for (Expr e : window.map) {
    for_each_atom(e, [&](const Atom& atom) {
      if (atom.kind == Atom::floor_div && atom.a == head) group = atom.b;
    });
  }
  if (std::none_of(window.map.begin(), window.map.end(),
                   [](Expr e) { return uses_variable(e, 1); })) {
    group = x.size(1);
  }
  if (!group.constant() || !proves_multiple(x.size(1), group)) return 1;
  Shape firsts = coordinates(x.sizes());
  firsts[1] = head / group * group;
  return x.view(x.sizes(), firsts).value() == x.value() ? group : 1;
}

/// Whether the gradient of repeated heads goes nowhere but into the sum over each group.
bool is_only_summed(const Value* gradient, const PerValue<std::vector<Node*>>& users, Expr group) {
  while (users[gradient].size() == 1) {
    const Node& user = *users[gradient][0];
    if (user.op == Op::reduce)
      return user.math == Math::add && user.type().numel() * group == gradient->type.numel();
    if (user.op != Op::view && (user.op != Op::pointwise || user.math != Math::convert))
      return false;
    gradient = &user.results[0];
  }
  return users[gradient].empty();
}

class AttentionPass {
public:
  AttentionPass(const Graph& graph, const Options& options)
      : options_(options), users_(users_of(graph)) {}

  void forward(Rewriter& out, const Node& node) {
    Plan& plan = plans_[&node] = make_plan(out, node);
    Node call = describe(out, node, plan);
    std::vector<Type> types{node.results[0].type};
    const Type object{.kind = Type::object};
    const Argument& dropout = node.arguments[A::dropout];
    const Argument& scale = node.arguments[A::scale];
    bool causal = plan.mask.causal;
    auto& arguments = call.arguments;
    switch (plan.executor) {
    case Executor::ours: types.push_back(node.results[1].type); break;
    case Executor::cpu:
      call.name = "aten._scaled_dot_product_flash_attention_for_cpu.default";
      arguments.insert(arguments.end(), {dropout, causal, call.refer(plan.bias), scale});
      types.push_back(object);
      break;
    case Executor::efficient:
      call.name = "aten._scaled_dot_product_efficient_attention.default";
      arguments.insert(arguments.end(), {call.refer(plan.bias), true, dropout, causal, scale});
      types.resize(4, object);
      break;
    case Executor::flash:
      call.name = "aten._scaled_dot_product_flash_attention.default";
      arguments.insert(arguments.end(), {dropout, causal, false, scale});
      types.resize(9, {.kind = Type::none});
      types[1] = types[6] = types[7] = object;
      break;
    }
    call.marks.random = plan.executor != Executor::ours && dropout.as<double>() > 0;
    plan.forward = &out.add(std::move(call), std::move(types));
    out.replace(node, {&plan.forward->results[0], &plan.forward->results[1]});
  }

  void backward(Rewriter& out, const Node& node) {
    const Plan& plan = plans_.at(node.value(A::lse)->node);
    Node call = describe(out, node, plan);
    auto saved = [&](size_t k) { return call.refer(&plan.forward->results[k]); };
    Value* gradient = out[node.value(A::gradient)];
    std::vector<Type> types;
    for (const Tensor& x : {plan.q, plan.k, plan.v}) {
      types.push_back(
          dense({.dtype = x.dtype(), .device = x.device(), .sizes = x.sizes()}, {0, 2, 1, 3}));
    }
    const Argument& dropout = node.arguments[A::dropout];
    const Argument& scale = node.arguments[A::scale];
    bool causal = plan.mask.causal;
    auto& arguments = call.arguments;
    if (plan.executor != Executor::ours) {
      call.name = plan.forward->name;
      call.name.insert(call.name.rfind('.'), "_backward");
      arguments.insert(arguments.begin(), call.refer(place_heads(out, gradient)));
    }
    switch (plan.executor) {
    case Executor::ours:
      arguments.insert(arguments.end(), {call.refer(gradient), saved(0), saved(1)});
      break;
    case Executor::cpu:
      arguments.insert(arguments.end(),
                       {saved(0), saved(1), dropout, causal, call.refer(plan.bias), scale});
      break;
    case Executor::efficient:
      arguments.insert(arguments.end(),
                       {call.refer(plan.bias), saved(0), saved(1), saved(2), saved(3), dropout,
                        Argument::List{true, true, true, false}, causal, scale});
      types.push_back({.kind = Type::none});
      break;
    case Executor::flash:
      arguments.insert(arguments.end(), {saved(0),
                                         saved(1),
                                         {},
                                         {},
                                         plan.q.size(2),
                                         plan.k.size(2),
                                         dropout,
                                         causal,
                                         saved(6),
                                         saved(7),
                                         scale});
      break;
    }
    Node& added = out.add(std::move(call), std::move(types));
    out[&node.results[0]] = added.result();
    // The kernel has summed each group. Its first head carries the sum and the others zero, so the
    // sum that follows folds away.
    for (size_t k : {1, 2}) {
      const Shape& sizes = node.results[k].type.sizes;
      Shape map = coordinates(sizes);
      Expr is_first = equal(map[1] % plan.group, 0);
      map[1] = map[1] / plan.group;
      out[&node.results[k]] = out.view(&added.results[k], sizes, map, is_first);
    }
  }

private:
  Executor choose(const Node& node, const Plan& plan, bool is_structured) const {
    Tensor q = plan.q;
    bool suits_ours =
        is_structured && q.size(3) == plan.v.size(3) && node.arguments[A::scale].as<double>() > 0;
    if (!q.device().is_cuda()) {
      bool is_plain = q.dtype() == DType::f32 && node.value(A::seed) == nullptr;
      return suits_ours && is_plain ? Executor::ours : Executor::cpu;
    }
    int capability = options_.target(q.device()).capability;
    if (!is_structured || !is_half(q.dtype()) || capability < 80 || q.size(3) != plan.v.size(3))
      return Executor::efficient;
    if (capability == 90 && (q.size(3) == 64 || q.size(3) == 128) && !options_.deterministic &&
        suits_ours) {
      return Executor::ours;
    }
    const MaskStructure& mask = plan.mask;
    // Flash aligns a causal mask with the last key, and torch with the first.
    bool is_plain = !mask.window && !mask.keys && !mask.documents &&
                    (!mask.causal || q.size(2) == plan.k.size(2));
    return is_plain && q.size(3).range().high <= 128 ? Executor::flash : Executor::efficient;
  }

  Plan make_plan(Rewriter& out, const Node& node) const {
    auto operand = [&](size_t k) {
      return node.value(k) != nullptr ? Tensor(out, out[node.value(k)]) : Tensor();
    };
    Plan plan{.q = operand(A::q), .k = operand(A::k), .v = operand(A::v)};
    Shape scores{plan.q.size(0), plan.q.size(1), plan.q.size(2), plan.k.size(2)};
    Tensor mask = operand(A::mask);
    auto structure = mask ? analyze_mask(mask, scores) : MaskStructure{};
    plan.mask = structure.value_or(MaskStructure{});
    plan.mask.causal |= node.arguments[A::causal].as<bool>();
    plan.executor = choose(node, plan, structure.has_value());

    if (plan.executor != Executor::ours) {
      bool is_whole = !structure || plan.mask.window || plan.mask.documents;
      Tensor rest = is_whole         ? mask
                    : plan.mask.keys ? plan.mask.keys.reshape({scores[0], 1, 1, scores[3]})
                                     : Tensor();
      if (rest) plan.bias = as_bias(rest, plan.q, scores);
    }
    if (plan.executor != Executor::efficient) share_heads(node, plan);
    return plan;
  }

  void share_heads(const Node& node, Plan& plan) const {
    Expr group = repeats_of(plan.k);
    if (group == 1 || repeats_of(plan.v) != group) return;
    for (const Node* backward : users_[&node.results[1]]) {
      if (backward->op != Op::attention_backward ||
          !is_only_summed(&backward->results[1], users_, group) ||
          !is_only_summed(&backward->results[2], users_, group)) {
        return;
      }
    }
    plan.group = group;
    for (Tensor* x : {&plan.k, &plan.v}) *x = x->slice(1, 0, x->size(1) / group, group);
  }

  /// An additive mask in memory, with aligned rows, broadcast by strides.
  static Value* as_bias(Tensor mask, Tensor q, const Shape& scores) {
    if (mask.dtype() == DType::boolean) mask = where(mask, q.number(0.0), -INFINITY);
    Shape sizes = mask.sizes();
    sizes.insert(sizes.begin(), 4 - sizes.size(), 1);
    sizes[3] = scores[3];
    mask = mask.to(q.dtype()).broadcast(sizes);
    Type type = padded(mask.value()->type, row_major(4));
    Value* buffer = mask.builder().buffer(mask.value(), type);
    for (int k = 0; k < 3; ++k) {
      if (sizes[k] != scores[k]) type.strides[k] = 0;
    }
    type.sizes = scores;
    return mask.builder().alias(buffer, type);
  }

  /// The arguments that forward and backward start with.
  static Node describe(Rewriter& out, const Node& node, const Plan& plan) {
    bool is_ours = plan.executor == Executor::ours;
    Node call{.op = is_ours ? node.op : Op::call};
    for (const Tensor& x : {plan.q, plan.k, plan.v}) {
      call.arguments.push_back(call.refer(is_ours ? x.value() : place_heads(out, x.value())));
    }
    if (!is_ours) return call;
    const MaskStructure& mask = plan.mask;
    Value* seed = node.value(A::seed);
    call.arguments.insert(call.arguments.end(), {{},
                                                 node.arguments[A::dropout],
                                                 mask.causal,
                                                 node.arguments[A::scale],
                                                 mask.window ? Argument(*mask.window) : Argument(),
                                                 call.refer(mask.keys.value()),
                                                 call.refer(mask.documents.value()),
                                                 call.refer(seed != nullptr ? out[seed] : nullptr),
                                                 node.arguments[A::stream]});
    return call;
  }

  const Options& options_;
  PerValue<std::vector<Node*>> users_;
  std::unordered_map<const Node*, Plan> plans_;
};

} // namespace

Graph lower_attention(const Graph& graph, const Options& options) {
  AttentionPass pass(graph, options);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (node.op == Op::attention) pass.forward(out, node);
    if (node.op == Op::attention_backward) pass.backward(out, node);
    return node.op == Op::attention || node.op == Op::attention_backward;
  });
}

} // namespace hotpass
