// Flash attention, forward and backward, for Hopper and for the CPU.

#include "templates/template.h"

#include "ir/attention.h"
#include "templates/attention/cpu.h"
#include "templates/attention/hopper.h"
#include "templates/attention/lower.h"

namespace hotpass {
namespace {

using A = AttentionArgument;

/// Takes the node's arguments, and then its results. Its one scalar is the window.
class AttentionLauncher : public Launcher {
public:
  AttentionLauncher(const Node& node, const Target& target)
      : is_backward_(node.op == Op::attention_backward), is_cuda_(node.type().device.is_cuda()),
        multiprocessors_(target.processors) {
    const Type& q = node.value(A::q)->type;
    auto has = [&](size_t k) { return !node.arguments[k].is_none(); };
    variant = {q.dtype,
               static_cast<int>(q.sizes[3].hint()),
               node.arguments[A::causal].as<bool>(),
               has(A::window),
               has(A::key_mask),
               has(A::documents),
               has(A::seed)};
    constants_ = {
        .scale = static_cast<float>(node.arguments[A::scale].as<double>()),
        .dropout = static_cast<float>(node.arguments[A::dropout].as<double>()),
        .stream_id = has(A::seed) ? static_cast<uint32_t>(node.arguments[A::stream].integer()) : 0};
  }

  size_t workspace_bytes(const LaunchArguments& arguments) const override {
    return is_cuda_ && is_backward_ ? cuda::attention_workspace(variant, problem_of(arguments)) : 0;
  }

  void launch(const LaunchArguments& arguments, Queue& queue) const override {
    const AttentionProblem problem = problem_of(arguments);
    if (is_cuda_)
      return cuda::launch_attention(variant, is_backward_, problem, multiprocessors_, queue);
    cpu::attend(problem, arguments.operands[A::q].sizes[3], {variant.causal, variant.windowed},
                is_backward_, queue.parallel_for());
  }

  cuda::AttentionVariant variant;

private:
  AttentionProblem problem_of(const LaunchArguments& arguments) const {
    const auto& in = arguments.operands;
    const auto results = in.last(is_backward_ ? 3 : 2);
    auto heads = [](const TensorArgument& x) -> Heads {
      auto stride = [&](int axis) { return x.sizes[axis] == 1 ? 0 : x.strides[axis]; };
      return {x.data, stride(0), stride(1), stride(2)};
    };
    AttentionProblem p = constants_;
    p.batch = in[A::q].sizes[0];
    p.query_heads = in[A::q].sizes[1];
    p.key_heads = in[A::k].sizes[1];
    p.queries = in[A::q].sizes[2];
    p.keys = in[A::k].sizes[2];
    p.window = arguments.scalars[0];
    p.q = heads(in[A::q]);
    p.k = heads(in[A::k]);
    p.v = heads(in[A::v]);
    p.out = heads(is_backward_ ? in[A::out] : results[0]);
    p.lse = static_cast<float*>((is_backward_ ? in[A::lse] : results[1]).data);
    p.key_mask = static_cast<const uint8_t*>(in[A::key_mask].data);
    p.documents = static_cast<const int32_t*>(in[A::documents].data);
    p.seed = static_cast<const int64_t*>(in[A::seed].data);
    p.workspace = arguments.workspace;
    if (!is_backward_) return p;
    p.d_out = heads(in[A::gradient]);
    p.d_q = heads(results[0]);
    p.d_k = heads(results[1]);
    p.d_v = heads(results[2]);
    return p;
  }

  bool is_backward_, is_cuda_;
  int multiprocessors_;
  AttentionProblem constants_;
};

/// The results, with each gradient apart although they may share one buffer.
std::vector<Place> results_of(const ClaimedNode& claimed) {
  const Node& node = claimed.node;
  if (node.arguments.size() <= A::places) return claimed.results;
  std::vector<Place> results;
  for (size_t k : {A::q, A::k, A::v}) {
    Type type = node.value(k)->type;
    type.strides = node.arguments[A::places + k].shape();
    type.offset = type.strides.back();
    type.strides.pop_back();
    results.push_back({claimed.results[0].buffer, type});
  }
  return results;
}

Instance instantiate_attention(const ClaimedNode& claimed, const Options& options) {
  const Node& node = claimed.node;
  const Device device = node.type().device;
  auto launcher = std::make_shared<AttentionLauncher>(node, options.target(device));
  Instance instance{
      .kind = WorkKind::attention, .name = str("hotpass_", node.op), .launcher = launcher};
  if (device.is_cuda()) {
    for (Routine& routine :
         cuda::attention_routines(launcher->variant, node.op == Op::attention_backward, device))
      instance.routines.push_back(std::make_shared<const Routine>(std::move(routine)));
  }
  for (size_t k = 0; k < node.arguments.size(); ++k) {
    const Place place = claimed.place(k);
    instance.operands.push_back({place, device.is_cuda() && place.type.rank() == 4});
  }
  for (const Place& result : results_of(claimed)) instance.operands.push_back({result});
  instance.scalars = {launcher->variant.windowed ? node.arguments[A::window].as<Expr>() : 0};
  return instance;
}

bool is_attention(const Node& node, const Options&) {
  return node.op == Op::attention || node.op == Op::attention_backward;
}

} // namespace

extern const KernelTemplate kAttention{"lower-attention", lower_attention, is_attention,
                                       instantiate_attention};

} // namespace hotpass
