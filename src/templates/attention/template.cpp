// Flash attention, forward and backward, for GPUs from Ampere on and for the CPU.

#include "templates/template.h"

#include "ir/attention.h"
#include "templates/attention/library_race.h"
#include "templates/attention/lower.h"
#include "templates/attention/problem.h"

namespace hotpass {
namespace {

using A = AttentionArgument;

/// The operands of a launch: the node's fixed arguments, then four results, the tensors that
/// it adds to, and the captures.
constexpr size_t kFirstResult = A::backward_count, kFirstSum = kFirstResult + 4;
enum LaunchScalar : uint8_t { kLookback, kLookahead, kKernelScalars };

Heads heads(const TensorArgument& x) {
  if (x.data == nullptr) return {};
  auto stride = [&](int axis) { return x.sizes[axis] == 1 ? 0 : x.strides[axis]; };
  return {x.data, stride(0), stride(1), stride(2)};
}

class AttentionLauncher : public Launcher {
public:
  AttentionLauncher(const Node& node, std::unique_ptr<AttentionKernels> kernels,
                    std::unique_ptr<LibraryRace> race)
      : is_backward_(node.op == Op::attention_backward), sums_(node.inplace.size()),
        kernels_(std::move(kernels)), race_(std::move(race)) {
    auto number = [&](size_t k) {
      const bool is_given = k < node.arguments.size() && !node.arguments[k].is_none();
      return is_given ? static_cast<float>(node.arguments[k].as<double>()) : 1.0F;
    };
    const bool draws = node.value(A::seed) != nullptr;
    constants_ = {.scale = number(A::scale),
                  .gradient_scale = number(A::gradient_scale),
                  .dropout = draws ? node.arguments[A::dropout].as<double>() : 0,
                  .stream_id =
                      draws ? static_cast<uint32_t>(node.arguments[A::stream].integer()) : 0};
    HOTPASS_CHECK(constants_.dropout >= 0 && constants_.dropout <= 1,
                  "the dropout probability must be between 0 and 1, not ", constants_.dropout);
  }

  size_t workspace_bytes(const LaunchArguments& arguments) const override {
    return kernels_->workspace_bytes(problem_of(arguments));
  }

  void launch(const LaunchArguments& arguments, Queue& queue) const override {
    const AttentionProblem problem = problem_of(arguments);
    auto ours = [&] { kernels_->launch(problem, queue); };
    race_ ? race_->run(problem, queue, ours) : ours();
  }

private:
  AttentionProblem problem_of(const LaunchArguments& arguments) const {
    const auto& in = arguments.operands;
    const auto results = in.subspan(kFirstResult);
    AttentionProblem p = constants_;
    p.batch = in[A::q].sizes[0];
    p.query_heads = in[A::q].sizes[1];
    p.key_heads = in[A::k].sizes[1];
    p.queries = in[A::q].sizes[2];
    p.keys = in[A::k].sizes[2];
    p.qk_width = in[A::q].sizes[3];
    p.value_width = in[A::v].sizes[3];
    HOTPASS_CHECK(p.key_heads > 0 && p.query_heads % p.key_heads == 0, "attention has ",
                  p.query_heads, " query heads, which is not a multiple of its ", p.key_heads,
                  " key heads");
    const int64_t longest = p.queries + p.keys;
    p.lookback = std::clamp(arguments.scalars[kLookback], -longest, p.queries);
    p.lookahead = std::clamp(arguments.scalars[kLookahead], -longest, p.keys);
    p.q = heads(in[A::q]);
    p.k = heads(in[A::k]);
    p.v = heads(in[A::v]);
    p.out = heads(is_backward_ ? in[A::out] : results[0]);
    p.lse = static_cast<float*>((is_backward_ ? in[A::lse] : results[1]).data);
    p.peaks = static_cast<float*>((is_backward_ ? in[A::peaks] : results[2]).data);
    p.remainder = heads(is_backward_ ? in[A::remainder] : results[3]);
    p.classes = heads(in[A::classes]);
    p.sinks = heads(in[A::sinks]);
    p.key_mask = static_cast<const uint8_t*>(in[A::key_mask].data);
    p.document_starts = static_cast<const int32_t*>(in[A::document_starts].data);
    p.document_ends = static_cast<const int32_t*>(in[A::document_ends].data);
    p.seed = static_cast<const int64_t*>(in[A::seed].data);
    p.sums = in.subspan(kFirstSum, sums_);
    p.captures = in.subspan(kFirstSum + sums_);
    p.scalars = arguments.scalars + kKernelScalars;
    p.workspace = arguments.workspace;
    if (!is_backward_) return p;
    p.d_out = heads(in[A::gradient]);
    p.d_lse = static_cast<const float*>(in[A::d_lse].data);
    p.d_q = heads(results[0]);
    p.d_k = heads(results[1]);
    p.d_v = heads(results[2]);
    return p;
  }

  bool is_backward_;
  size_t sums_;
  std::unique_ptr<AttentionKernels> kernels_;
  std::unique_ptr<LibraryRace> race_; ///< Or null.
  AttentionProblem constants_;
};

/// Four results, with each gradient apart although they may share one buffer, and then the sums.
std::vector<Place> results_of(const ClaimedNode& claimed) {
  const Node& node = claimed.node;
  std::vector<Place> results = claimed.results;
  if (node.op == Op::attention) {
    results.resize(4);
    return results;
  }
  if (const auto* places = node.arguments[A::places].get<Argument::List>()) {
    results.insert(results.begin(), 2, results[0]);
    for (size_t k : {A::q, A::k, A::v}) {
      Type& type = results[k].type = node.value(k)->type;
      type.strides = places->at(k).shape();
      type.offset = type.strides.back();
      type.strides.pop_back();
    }
  }
  results.insert(results.begin() + 3, Place{});
  return results;
}

/// Null unless the libraries compute the same.
std::unique_ptr<LibraryRace> race_for(const Node& node) {
  const bool is_backward = node.op == Op::attention_backward;
  for (size_t k : {A::key_mask, A::document_starts, A::classes, A::mask_mod, A::score_mod, A::sinks,
                   A::seed}) {
    if (!node.arguments[k].is_none()) return nullptr;
  }
  if (is_backward && (node.value(A::d_lse) != nullptr ||
                      node.arguments[A::gradient_scale] != node.arguments[A::scale]))
    return nullptr;
  constexpr int kResults = kFirstResult;
  const Order forward{A::q, A::k, A::v, kResults, kResults + 1};
  const Order backward{A::q,        A::k,     A::v,         A::out,      A::lse,
                       A::gradient, kResults, kResults + 1, kResults + 2};
  std::vector<Argument> tensors;
  for (int k : is_backward ? backward : forward) tensors.emplace_back(Argument::Operand{k});
  return std::make_unique<LibraryRace>(node.type().dtype, std::move(tensors));
}

Instance instantiate_attention(const ClaimedNode& claimed, const Options& options) {
  const Node& node = claimed.node;
  const Type &q = node.value(A::q)->type, &v = node.value(A::v)->type;
  const Target& target = options.target(q.device);
  auto has = [&](size_t k) { return !node.arguments[k].is_none(); };
  const AttentionVariant variant{.is_backward = node.op == Op::attention_backward,
                                 .device = q.device,
                                 .element = q.dtype,
                                 .queries = q.sizes[2],
                                 .keys = v.sizes[2],
                                 .qk_width = q.sizes[3],
                                 .value_width = v.sizes[3],
                                 .has_key_mask = has(A::key_mask),
                                 .has_documents = has(A::document_starts),
                                 .has_classes = has(A::classes),
                                 .has_sinks = has(A::sinks),
                                 .has_dropout = has(A::seed),
                                 .is_deterministic = options.deterministic,
                                 .hooks = AttentionHooks(claimed)};
  auto kernels = target.cuda ? cuda_attention(variant, target) : cpu_attention(variant, target);

  Instance instance{WorkKind::attention, str("hotpass_", node.op), kernels->routines};
  for (size_t k = 0; k < kFirstResult; ++k) {
    const bool is_heads = k <= A::v || k == A::gradient || k == A::out || k == A::remainder;
    instance.operands.push_back(
        {k < node.arguments.size() ? claimed.place(k) : Place{}, target.cuda && is_heads});
  }
  for (const Place& result : results_of(claimed)) instance.operands.push_back({result});
  for (const Place& capture : variant.hooks.captures) instance.operands.push_back({capture});
  instance.scalars = {has(A::lookback) ? node.arguments[A::lookback].as<Expr>() : variant.queries,
                      has(A::lookahead) ? node.arguments[A::lookahead].as<Expr>() : variant.keys};
  std::ranges::copy(kernels->scalars, std::back_inserter(instance.scalars));
  const bool races = !kernels->is_tuned && !options.deterministic &&
                     options.uses(Optimization::attention_libraries);
  instance.launcher = std::make_shared<AttentionLauncher>(node, std::move(kernels),
                                                          races ? race_for(node) : nullptr);
  return instance;
}

bool is_attention(const Node& node, const Options&) {
  return node.op == Op::attention || node.op == Op::attention_backward;
}

} // namespace

extern const KernelTemplate kAttention{.pass_name = "lower-attention",
                                       .lower = lower_attention,
                                       .claims = is_attention,
                                       .instantiate = instantiate_attention,
                                       .bounds_indices = true};

} // namespace hotpass
