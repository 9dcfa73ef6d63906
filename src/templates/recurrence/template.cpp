// Chunked linear recurrences: the gated delta rule and Mamba2's.

#include "templates/recurrence/recurrence.h"

namespace hotpass {
namespace recurrence {
namespace {

/// Takes the call's arguments, and then its results.
class RecurrenceLauncher : public Launcher {
public:
  RecurrenceLauncher(std::unique_ptr<Kernels> kernels, bool is_backward)
      : kernels_(std::move(kernels)), is_backward_(is_backward) {}

  size_t workspace_bytes(const LaunchArguments& arguments) const override {
    return kernels_->workspace_bytes(problem_of(arguments));
  }

  void launch(const LaunchArguments& arguments, Queue& queue) const override {
    const Problem problem = problem_of(arguments);
    if (problem.batch > 0) kernels_->launch(problem, queue);
  }

private:
  Problem problem_of(const LaunchArguments& arguments) const {
    const auto& in = arguments.operands;
    auto heads = [&](size_t k) {
      return Heads{in[k].data, in[k].strides[0], in[k].strides[1], in[k].strides[2]};
    };
    auto floats = [&](size_t k) {
      return k < in.size() ? static_cast<float*>(in[k].data) : nullptr;
    };
    constexpr size_t kResults = In::count;
    Problem problem{.q = heads(In::q),
                    .k = heads(In::k),
                    .v = heads(In::v),
                    .out = heads(is_backward_ ? size_t{In::d_out} : kResults + Out::out),
                    .log_decay = floats(In::log_decay),
                    .beta = floats(In::beta),
                    .initial = floats(In::initial),
                    .final = floats(is_backward_ ? size_t{In::d_final} : kResults + Out::final),
                    .workspace = static_cast<char*>(arguments.workspace),
                    .batch = in[In::v].sizes[0],
                    .length = in[In::v].sizes[1],
                    .heads = in[In::v].sizes[2]};
    if (!is_backward_) return problem;
    problem.d_q = heads(kResults + Out::d_q);
    problem.d_k = heads(kResults + Out::d_k);
    problem.d_residual = heads(kResults + Out::d_residual);
    problem.d_log_decay = floats(kResults + Out::d_log_decay);
    problem.d_beta = floats(kResults + Out::d_beta);
    problem.d_initial = floats(kResults + Out::d_initial);
    return problem;
  }

  std::unique_ptr<Kernels> kernels_;
  bool is_backward_;
};

bool claims(const Node& node, const Options&) {
  return node.name == kForwardCall || node.name == kBackwardCall;
}

Instance instantiate(const ClaimedNode& claimed, const Options& options) {
  const Node& node = claimed.node;
  const bool is_backward = node.name == kBackwardCall;
  const Type& k = node.value(In::k)->type;
  const Type& v = node.value(In::v)->type;
  const Variant variant = Variant::of(node).value();
  auto kernels = (variant.uses_tensor_cores() ? tensor_core_kernels : float32_kernels)(
      variant, is_backward, v.device, options.target(v.device));

  Instance instance{WorkKind::fused_kernel,
                    is_backward ? "hotpass_recurrence_backward" : "hotpass_recurrence",
                    kernels->routines};
  for (size_t position = 0; position < In::count; ++position) {
    const bool is_heads = position <= In::v || position == In::d_out;
    instance.operands.push_back(
        {position < node.arguments.size() ? claimed.place(position) : Place{},
         is_heads && variant.uses_tensor_cores()});
  }
  for (const Place& result : claimed.results) instance.operands.push_back({result});
  instance.launcher = std::make_shared<RecurrenceLauncher>(std::move(kernels), is_backward);
  // Each token reads the state, writes it and, for the correction, reads it once more.
  instance.flops = v.numel() * k.sizes[3] * (variant.is_delta_rule ? 6 : 4) * (is_backward ? 2 : 1);
  return instance;
}

} // namespace

std::optional<Variant> Variant::of(const Node& call) {
  auto size = [&](size_t position, size_t axis) {
    const Value* x = call.value(position);
    HOTPASS_CHECK(x != nullptr && x->type.rank() == 4, call.name, " needs tensors of 4 axes");
    return static_cast<int>(x->type.sizes[axis].constant().value_or(0));
  };
  const int key_heads = size(In::k, 2), heads = size(In::v, 2);
  const Variant variant{call.value(In::v)->type.dtype, size(In::k, 3), size(In::v, 3),
                        key_heads > 0 ? heads / key_heads : 0,
                        call.arguments.at(In::delta_rule).as<bool>()};
  const bool is_known = std::min({variant.key_width, variant.value_width, variant.group}) > 0;
  return is_known && widened(variant.element) == DType::f32 ? std::optional(variant) : std::nullopt;
}

std::string Variant::source() const {
  constexpr std::string_view kProblemText =
#include "templates/recurrence/problem.cuh.inc"
      ;
  return str("constexpr int kKeyWidth = ", key_width, ", kValueWidth = ", value_width,
             ", kGroup = ", group, ";\nconstexpr bool kIsDeltaRule = ", is_delta_rule, ";\n",
             kProblemText);
}

} // namespace recurrence

extern const KernelTemplate kRecurrence{"lower-recurrences", recurrence::lower, recurrence::claims,
                                        recurrence::instantiate};

} // namespace hotpass
