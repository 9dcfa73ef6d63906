#include "templates/attention/written.h"

#include "ir/attention.h"
#include "ops/matmul.h"
#include "passes/liveness.h"
#include "templates/attention/executors.h"
#include "templates/attention/pattern.h"

namespace hotpass {
namespace {

using D = DenseAttentionArgument;
using B = DenseAttentionBackwardArgument;

constexpr int64_t kLeastKeys = 32;

void check_operands(const AttentionInputs& in) {
  const DType dtype = in.q.dtype();
  if (in.k.dtype() != dtype || in.v.dtype() != dtype || !is_float(dtype) ||
      !in.q.size(1).constant() || !in.q.size(3).constant() || !in.v.size(3).constant() ||
      in.k.size(2).hint() < kLeastKeys || !proves_nonneg(in.q.numel() * in.v.numel() - 1) ||
      in.dropout >= 1) {
    refuse("no kernel has these sizes");
  }
}

/// Whether `x` may be `lowest` or less, although the scores and their factors are not.
bool may_hide(Tensor x, double lowest, ScoreLifter& lifter, int depth = 0) {
  constexpr int kDeepest = 8;
  if (x.value() == lifter.scores().value()) return false;
  x = opened(x);
  const Node& node = *x.value()->node;
  if (auto number = number_of(x)) return *number <= lowest;
  if (!is_float(x.dtype()) || is_math(node, Math::tanh) || is_math(node, Math::rough_tanh))
    return false;
  const bool scales = is_math(node, Math::mul) || is_math(node, Math::div);
  if (depth == kDeepest || !(scales || is_math(node, Math::add) || is_math(node, Math::where) ||
                             is_math(node, Math::convert))) {
    return true;
  }
  return std::ranges::any_of(node.operands, [&](Value* operand) {
    const bool is_factor = scales && lifter.depends(x.value()) && !lifter.depends(operand);
    return !is_factor && may_hide(x.with(operand), lowest, lifter, depth + 1);
  });
}

} // namespace

/// One attention. A softmax of nothing gives NaN where a kernel gives zero, so that is put back.
class WrittenAttention::Found {
public:
  explicit Found(const AttentionPattern& pattern) : pattern_(pattern) {}

  /// What stands for the result of `exit`. Null if the attention stays as it was written.
  Tensor replace(Decomposer& out, const Node& exit) {
    if (&exit != pattern_.output && &exit != pattern_.scores)
      return node_ != nullptr ? backward(out, exit) : Tensor();
    try {
      return &exit == pattern_.scores ? split_scores(Call(out, exit)) : forward(out);
    } catch (const Error&) {
      node_ = nullptr;
      return {};
    }
  }

private:
  /// A `baddbmm` as a matmul, with its scaling and its bias apart. Null for a `bmm`.
  Tensor split_scores(const Call& c) {
    if (!c.node.name.starts_with("aten.baddbmm")) return {};
    dot_products_ = matmul(c.tensor(1), c.tensor(2), {}, c.tensor(1).dtype());
    const Tensor scaled = dot_products_.widen() * c.number(4);
    return c.number(3) == 0 ? scaled : scaled + c.tensor(0).widen() * c.number(3);
  }

  Tensor forward(Decomposer& out) {
    const auto& [axes, first, second] =
        std::tie(pattern_.axes, pattern_.of_scores, pattern_.of_weights);
    auto of = [&](const Value* old) { return Tensor(out, out[old]); };
    const Tensor scores = dot_products_ ? dot_products_ : of(&pattern_.scores->results[0]);
    in_ = {.q = axes.by_queries(upright(of(pattern_.queries), first), first),
           .k = axes.by_keys(upright(of(pattern_.keys), first).transpose(1, 2), first),
           .v = axes.by_keys(upright(of(pattern_.values), second), second),
           .scores = axes.by_queries(upright(scores, first), first),
           .modified = axes.by_scores(of(pattern_.logits))};
    if (pattern_.sinks != nullptr) in_.sinks = per_query(axes.by_scores(of(pattern_.sinks)));
    if (pattern_.hidden != nullptr)
      in_.mask =
          axes.by_scores(logical_not(of(pattern_.hidden)).broadcast(pattern_.logits->type.sizes));
    if (pattern_.dropout != nullptr) {
      Call call(out, *pattern_.dropout);
      if (!call.has(2) || call.flag(2)) in_.dropout = call.number(1);
    }
    check_operands(in_);
    if (prefers_matmuls(in_, out.options)) refuse("its matmuls are faster");
    ScoreFunction function(in_);
    if (!function.lifter.is_elementwise() || !function.lifter.depends(function.modified.value()))
      refuse("it mixes scores");
    if (in_.mask &&
        may_hide(function.lifter.lift(in_.modified), kUnreachableScore, function.lifter))
      refuse("it may hide scores that are not zeroed afterwards");
    const bool has_ours = has_attention_kernel(in_, out.options);
    const bool is_ours = (has_ours && !prefers_library(in_, out.options)) ||
                         !by_library({*pattern_.output, in_, function}, out.options);
    if (is_ours && !has_ours) refuse("no kernel takes it on this device");
    if (!is_ours) prepare_for_library(function);

    node_ = &dense_attention(out, in_, stream_for_dropout(out));
    if (is_ours && !in_.sinks && !in_.mask &&
        (!function.mask.is_never_empty(function.sizes) ||
         may_hide(function.modified, -INFINITY, function.lifter)))
      is_empty_ = eq(result(D::lse), -INFINITY).unsqueeze(3);
    Tensor output = result(D::out);
    if (is_spoilt_) output = where(is_spoilt_, NAN, output);
    if (is_empty_) output = where(is_empty_, NAN, output);
    return upright(axes.from_queries(output, second), second);
  }

  Tensor backward(Decomposer& out, const Node& exit) const {
    const auto& [axes, first, second] =
        std::tie(pattern_.axes, pattern_.of_scores, pattern_.of_weights);
    if (&exit == pattern_.d_q || &exit == pattern_.d_k) {
      const Tensor d_scores = axes.by_queries(upright({out, out[pattern_.d_scores]}, first), first);
      Node& pair = dense_scores_backward(d_scores, in_.q, in_.k);
      return upright(&exit == pattern_.d_q
                         ? axes.from_queries({out, &pair.results[0]}, first)
                         : axes.from_keys({out, &pair.results[1]}, first).transpose(1, 2),
                     first);
    }
    Tensor gradient = axes.by_queries(upright({out, out[pattern_.gradient]}, second), second);
    if (&exit == pattern_.d_sinks) {
      const Tensor delta = per_query((result(D::out).widen() * gradient.widen()).sum({3}));
      return axes.from_scores((-exp(in_.sinks.widen() - result(D::lse)) * delta).unsqueeze(3));
    }
    if (is_spoilt_) gradient = where(is_spoilt_, NAN, gradient);
    if (is_empty_) gradient = where(is_empty_, 0, gradient);
    Node& added = dense_attention_backward(out, *node_, gradient);
    if (&exit == pattern_.d_logits) return axes.from_scores({out, &added.results[B::d_modified]});
    Tensor d_v(out, &added.results[B::d_v]);
    if (is_empty_) d_v = where(is_empty_.reduce(Math::max, {2}), NAN, d_v);
    return upright(axes.from_keys(d_v, second), second);
  }

  /// The CPU's kernel draws the mask that the dropout would have. A GPU's draws another, and takes
  /// a stream of its own, by which an eager rerun finds that it cannot repeat the call.
  RandomStream stream_for_dropout(Decomposer& out) const {
    if (in_.dropout == 0) return {};
    const Device device = in_.q.device();
    if (out.options.target(device).cuda) return out.random_stream(*pattern_.dropout, device);
    if (!pattern_.drops_in_order) refuse("the kernel would draw another mask");
    return out.stream_of(*pattern_.dropout);
  }

  Tensor result(size_t k) const { return in_.q.with(&node_->results[k]); }
  static Tensor per_query(Tensor x) { return x.reshape(pick(x.sizes(), {0, 1, 2})); }

  /// A factor or a result of a matmul, as it is if the rows of the scores are the queries.
  static Tensor upright(Tensor x, const Arrangement& arrangement) {
    return arrangement.is_transposed ? x.transpose(1, 2) : x;
  }

  /// ATen's kernels add any mask but the causal one to the scores, and a NaN would get through
  /// that.
  void prepare_for_library(const ScoreFunction& function) {
    const MaskStructure& mask = function.mask;
    if (!mask.keys && !mask.rest && !mask.documents && !mask.lookback &&
        mask.lookahead.value_or(0) == 0)
      return;
    const Tensor seen = compacted(all_of(function.conditions));
    if (!in_.mask && !mask.is_never_empty(function.sizes))
      is_empty_ = logical_not(seen.reduce(Math::max, {3}));
    const Tensor is_broken = logical_not(abs(in_.k.widen()) < INFINITY).reduce(Math::max, {3});
    is_spoilt_ = (seen & is_broken.transpose(2, 3)).reduce(Math::max, {3});
    in_.k = where(is_broken, 0, in_.k);
  }

  AttentionPattern pattern_;
  Tensor dot_products_; ///< Of a `baddbmm`.
  AttentionInputs in_;
  Node* node_ = nullptr; ///< The `dense_attention`, once forward has been replaced.
  Tensor is_empty_;      ///< For each query, whether it sees no key. Null if none can.
  Tensor is_spoilt_;     ///< For each query, whether it sees a key that the kernel was spared.
};

WrittenAttention::WrittenAttention(const Graph& graph) {
  // Weights that are averaged and then dropped, as `nn.MultiheadAttention`'s often are, have no
  // reader that counts.
  const NodeSet live = live_nodes(graph);
  auto users = users_of(graph);
  for (const auto& node : graph.nodes()) {
    for (const Value& result : node->results)
      std::erase_if(users[&result], [&](const Node* user) { return !live.contains(user); });
  }
  for (const auto& node : graph.nodes()) {
    const auto pattern = match_attention(*node, users);
    if (!pattern) continue;
    Found* found = found_.emplace_back(std::make_unique<Found>(*pattern)).get();
    for (const Node* exit : {pattern->scores, pattern->output, pattern->d_logits, pattern->d_sinks,
                             pattern->d_q, pattern->d_k, pattern->d_v}) {
      if (exit != nullptr) exits_.emplace(exit, found);
    }
  }
}

WrittenAttention::~WrittenAttention() = default;

bool WrittenAttention::replace(Decomposer& out, const Node& node) {
  auto entry = exits_.find(&node);
  const Tensor result = entry == exits_.end() ? Tensor() : entry->second->replace(out, node);
  if (result) out.replace(node, {result.to(node.type().dtype).reshape(node.type().sizes).value()});
  return static_cast<bool>(result);
}

} // namespace hotpass
