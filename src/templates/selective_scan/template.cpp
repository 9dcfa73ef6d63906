// Mamba's selective scan, which never holds the states of all steps. See problem.cuh.

#include "templates/template.h"

#include <cstring>

#include "cuda/codegen/codegen.h"
#include "ir/rewriter.h"
#include "ops/tensor.h"
#include "passes/placement.h"
#include "support/integers.h"
#include "templates/selective_scan/problem.h"

namespace hotpass {
namespace selective_scan {
namespace {

constexpr std::string_view kProblemText =
#include "templates/selective_scan/problem.cuh.inc"
    ;
constexpr std::string_view kKernelsText =
#include "templates/selective_scan/kernels.cuh.inc"
    ;

/// The arguments and then the results of each call are the first members of `Problem`, in order.
constexpr std::string_view kForward = "hotpass.selective_scan_forward.default";
constexpr std::string_view kBackward = "hotpass.selective_scan_backward.default";
constexpr std::string_view kPlacedForward = "template.selective_scan_forward";
constexpr std::string_view kPlacedBackward = "template.selective_scan_backward";
enum Position : uint8_t { kInput, kDelta, kRate };
constexpr size_t kForwardTensors = 8, kBackwardTensors = 13;
constexpr unsigned kThreads = 128;

bool claims(const Node& node, const Options&) {
  return node.name == kPlacedForward || node.name == kPlacedBackward;
}

Graph lower(const Graph& graph, const Options& options) {
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (node.name != kForward && node.name != kBackward) return false;
    const size_t tensors = node.name == kForward ? kForwardTensors : kBackwardTensors;
    HOTPASS_CHECK(node.operands.size() + node.results.size() == tensors &&
                      node.operands.size() > kRate && node.operands[kInput]->type.rank() == 3 &&
                      node.operands[kRate]->type.rank() == 2,
                  node.name, " does not have the tensors of a selective scan");
    const bool reads_narrow = options.target(node.type().device).cuda;
    std::vector<Value*> operands = out.operands_of(node);
    for (size_t k = 0; k < operands.size(); ++k) {
      const Tensor operand(out, operands[k]);
      const bool stays = reads_narrow && k < kRate;
      operands[k] = place_dense(out, (stays ? operand : operand.to(node.type().dtype)).value());
    }
    Node placed = node.with({});
    placed.name = node.name == kForward ? kPlacedForward : kPlacedBackward;
    placed.results = node.results;
    out.replace(node, out.copy(placed, operands));
    return true;
  });
}

class ScanLauncher : public Launcher {
public:
  ScanLauncher(bool is_cuda, bool is_double) : is_cuda_(is_cuda), is_double_(is_double) {}

  void launch(const LaunchArguments& arguments, Queue& queue) const override {
    std::vector<void*> words(sizeof(AnyProblem) / sizeof(void*));
    std::ranges::transform(arguments.operands, words.begin(), &TensorArgument::data);
    std::memcpy(static_cast<void*>(&words[kBackwardTensors]), arguments.scalars,
                4 * sizeof(int64_t));
    AnyProblem p{};
    std::memcpy(&p, static_cast<const void*>(words.data()), sizeof p);
    const int64_t tasks = p.batch * divide_up(p.channels, kChannels) * (p.states / kStates);
    if (tasks == 0) return;
    if (!is_cuda_) {
      const bool is_backward = arguments.operands.size() == kBackwardTensors;
      return run_on_cpu(p, is_backward, is_double_, tasks, queue.parallel_for());
    }
    queue.submit(
        {queue.function(0), {static_cast<unsigned>(tasks)}, {kThreads}, words, words.size()});
  }

private:
  bool is_cuda_, is_double_;
};

Instance instantiate(const ClaimedNode& claimed, const Options& options) {
  const Type& real = claimed.node.type();
  const Type& input = claimed.place(kInput).type;
  const DType delta = claimed.place(kDelta).type.dtype;
  const Expr states = claimed.place(kRate).type.sizes[0];
  const bool is_forward = claimed.node.name == kPlacedForward;
  const char* direction = is_forward ? "forward" : "backward";
  const bool is_cuda = options.target(real.device).cuda;
  Instance instance{.kind = WorkKind::fused_kernel,
                    .name = str("hotpass_selective_scan_", direction),
                    .scalars = {input.sizes[0], input.sizes[1], input.sizes[2], states},
                    .launcher = std::make_shared<ScanLauncher>(is_cuda, real.dtype == DType::f64),
                    .flops = (is_forward ? 7 : 24) * input.numel() * states};
  for (const Place& place : claimed.operands) instance.operands.push_back({place});
  for (const Place& place : claimed.results) instance.operands.push_back({place});
  if (!is_cuda) return instance;
  std::string text =
      str("constexpr int kAcross = ", kThreads, ", kDown = 1;\n", cuda::prelude(),
          "#define TASK_FUNCTION INLINE\n#define KERNEL_NAME ", instance.name,
          "\n#define DIRECTION ", direction, '\n', kProblemText, "using Real = ", real.dtype,
          ";\nusing Input = ", input.dtype, ";\nusing Delta = ", delta,
          ";\nusing Arguments = Problem<Real, Input, Delta>;\n", kKernelsText);
  instance.routines = {
      std::make_shared<const Routine>(Routine{instance.name, std::move(text), real.device})};
  return instance;
}

} // namespace
} // namespace selective_scan

extern const KernelTemplate kSelectiveScan{"lower-selective-scans", selective_scan::lower,
                                           selective_scan::claims, selective_scan::instantiate};

} // namespace hotpass
