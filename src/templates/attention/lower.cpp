// The pass works on a copy of the graph. Its analyses and the executors add their nodes after the
// copy's end, and say which old values those replace. The result is then put in order by emitting
// each replacement, with what it needs, where the old value stood.

#include "templates/attention/lower.h"

#include "ir/attention.h"
#include "passes/passes.h"
#include "templates/attention/executors.h"

namespace hotpass {
namespace {

using D = DenseAttentionArgument;
using B = DenseAttentionBackwardArgument;
using Users = PerValue<std::vector<Node*>>;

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
bool is_only_summed(const Value* gradient, const Users& users, Expr group) {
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

bool is_dense_node(const Node& node) {
  return node.op == Op::dense_attention || node.op == Op::dense_attention_backward ||
         node.op == Op::dense_scores_backward;
}

struct Replacements {
  std::unordered_map<const Value*, Value*> values;
  /// What the kernels have summed for a value. Their shares of it are gone from the graph.
  std::multimap<const Value*, Value*> addends;
};

class AttentionLowering {
public:
  AttentionLowering(const Graph& graph, Builder& builder, const Options& options)
      : out_(builder), options_(options), users_(users_of(graph)) {}

  void visit(Node& node) {
    out_.continue_from(node);
    if (node.op == Op::dense_attention) lower(node);
    if (node.op != Op::dense_scores_backward || replacements.values.contains(node.result())) return;
    const auto [d_q, d_k] = pull_back_scores(tensor(node, 0), tensor(node, 1), tensor(node, 2));
    replace(node.results[0], d_q);
    replace(node.results[1], d_k);
  }

  Replacements replacements;

private:
  Tensor tensor(const Node& node, size_t k) const {
    return node.value(k) != nullptr ? Tensor(out_, node.value(k)) : Tensor();
  }

  void replace(const Value& old, Tensor by) {
    if (by) replacements.values[&old] = by.to(old.type.dtype).value();
  }

  Attention analyze(Node& node) {
    const auto& arguments = node.arguments;
    const AttentionInputs inputs{tensor(node, D::q),
                                 tensor(node, D::k),
                                 tensor(node, D::v),
                                 tensor(node, D::mask),
                                 arguments[D::dropout].as<double>(),
                                 arguments[D::causal].as<bool>(),
                                 arguments[D::scale].as<double>(),
                                 tensor(node, D::scores),
                                 tensor(node, D::modified),
                                 tensor(node, D::classes),
                                 tensor(node, D::sinks),
                                 arguments[D::is_flex].as<bool>()};
    Attention a{node, inputs, ScoreFunction(inputs)};
    a.uses_peaks = !users_[&node.results[D::peaks]].empty();
    for (Node* user : users_[&node.results[D::lse]]) {
      if (user->op != Op::dense_attention_backward || user->value(B::lse)->node != &node) {
        a.uses_lse = true;
        continue;
      }
      out_.continue_from(*user);
      const Tensor d_lse = tensor(*user, B::d_lse), d_modified(out_, &user->results[B::d_modified]);
      a.backwards.push_back({user, tensor(*user, B::gradient),
                             d_lse && number_of(d_lse) != 0 ? d_lse : Tensor(), d_modified,
                             follow_gradients(d_modified, inputs, a.function, users_)});
    }
    out_.continue_from(node);
    share_heads(a);
    return a;
  }

  /// The node whose first two results are the gradients of q and k.
  static const Node& query_key_gradients(const Attention::Backward& b) {
    return b.uses.scores_backward != nullptr ? *b.uses.scores_backward : *b.node;
  }

  void share_heads(Attention& a) const {
    a.k = a.inputs.k;
    a.v = a.inputs.v;
    const Expr group = repeats_of(a.k);
    if (group == 1 || repeats_of(a.v) != group) return;
    for (const Attention::Backward& b : a.backwards) {
      if (!is_only_summed(&query_key_gradients(b).results[B::d_k], users_, group) ||
          !is_only_summed(&b.node->results[B::d_v], users_, group)) {
        return;
      }
    }
    a.group = group;
    for (Tensor* x : {&a.k, &a.v}) *x = x->slice(1, 0, x->size(1) / group, group);
  }

  std::unique_ptr<AttentionExecutor> choose(const Attention& a) const {
    auto executor = prefers_library(a.inputs, options_) ? by_library(a, options_) : nullptr;
    if (!executor) executor = by_our_kernel(a, options_);
    if (!executor) executor = by_library(a, options_);
    return executor ? std::move(executor) : by_matmuls(a);
  }

  void lower(Node& node) {
    const Attention a = analyze(node);
    const auto executor = choose(a);
    const ForwardResults forward = executor->forward();
    replace(node.results[D::out], forward.out);
    replace(node.results[D::lse], forward.lse);
    replace(node.results[D::peaks], forward.peaks);
    for (const Attention::Backward& b : a.backwards) {
      out_.continue_from(*b.node);
      BackwardResults results = executor->backward(b);
      if (executor->shares_heads()) {
        for (Tensor* x : {&results.d_k, &results.d_v}) *x = spread_over_group(*x, a.group);
      }
      replace_gradients(b, results);
    }
  }

  /// The kernel has summed each group. Its first head carries the sum and the others zero, so the
  /// sum that follows folds away.
  static Tensor spread_over_group(Tensor gradient, Expr group) {
    Shape sizes = gradient.sizes();
    sizes[1] = sizes[1] * group;
    Shape map = coordinates(sizes);
    const Expr is_first = equal(map[1] % group, 0);
    map[1] = map[1] / group;
    return gradient.view(sizes, map, is_first);
  }

  void replace_gradients(const Attention::Backward& b, const BackwardResults& results) {
    const Node& pair = results.has_followed_scores ? query_key_gradients(b) : *b.node;
    replace(pair.results[B::d_q], results.d_q);
    replace(pair.results[B::d_k], results.d_k);
    replace(b.node->results[B::d_v], results.d_v);
    Type unplaced = b.d_modified.value()->type;
    unplaced.strides.clear();
    replace(*b.d_modified.value(), results.d_modified
                                       ? results.d_modified
                                       : Tensor(out_, out_.single({.op = Op::absent}, unplaced)));
    for (size_t k = 0; k < results.sums.size(); ++k)
      replacements.addends.emplace(b.uses.sums[k].total, results.sums[k].value());
  }

  Builder& out_;
  const Options& options_;
  Users users_;
};

class Emitter {
public:
  Emitter(const Graph& from, Graph& to, const Replacements& replacements)
      : out_(from, to), replacements_(replacements) {}

  void visit(const Node& node) {
    if (!is_dense_node(node)) return emit(node);
    for (const Value& result : node.results) {
      if (replacements_.values.contains(&result)) need(&result);
    }
  }

private:
  Value* need(const Value* value) {
    if (out_[value] != nullptr) return out_[value];
    if (is_dense_node(*value->node)) return out_[value] = need(replacements_.values.at(value));
    emit(*value->node);
    return out_[value];
  }

  void emit(const Node& node) {
    if (!emitted_.insert(&node).second) return;
    for (const Value* operand : node.operands) need(operand);
    out_.keep(node);
    for (const Value& result : node.results) {
      for (auto [it, end] = replacements_.addends.equal_range(&result); it != end; ++it) {
        const Tensor addend(out_, need(it->second));
        out_.continue_from(node);
        out_[&result] = (addend.with(out_[&result]) + addend.to(result.type.dtype)).value();
      }
    }
  }

  Rewriter out_;
  const Replacements& replacements_;
  std::set<const Node*> emitted_;
};

} // namespace

Graph lower_attention(const Graph& graph, const Options& options) {
  Graph copy(graph.name);
  Rewriter builder(graph, copy);
  for (const auto& node : graph.nodes()) builder.keep(*node);
  if (std::ranges::none_of(copy.nodes(), [](auto& node) { return is_dense_node(*node); }))
    return copy;

  const size_t count = copy.nodes().size();
  AttentionLowering lowering(copy, builder, options);
  for (size_t k = 0; k < count; ++k) lowering.visit(*copy.nodes()[k]);

  Graph result(graph.name);
  Emitter emitter(copy, result, lowering.replacements);
  for (size_t k = 0; k < count; ++k) emitter.visit(*copy.nodes()[k]);
  // What was computed from a gradient that the kernel has used up is absent now.
  return drop_absent(result);
}

} // namespace hotpass
