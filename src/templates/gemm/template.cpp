// The GEMM for Hopper, dense or grouped, which hands each finished row to an epilogue. A grouped
// one reads the groups' ends on the device, and gathers rows as it loads them.

#include "templates/template.h"

#include "ir/grouped_matmul.h"
#include "ir/scaled_matmul.h"
#include "kernel/lower.h"
#include "passes/placement.h"
#include "support/hash.h"
#include "templates/gemm/launcher.h"
#include "templates/gemm/lower.h"

namespace hotpass {
namespace cuda::gemm {
namespace {

constexpr std::string_view kParametersText =
#include "templates/gemm/parameters.cuh.inc"
    ;
constexpr std::string_view kEpilogueText =
#include "templates/gemm/epilogue.cuh.inc"
    ;
constexpr std::string_view kProducerText =
#include "templates/gemm/producer.cuh.inc"
    ;
constexpr std::string_view kDenseText =
#include "templates/gemm/dense.cuh.inc"
    ;
constexpr std::string_view kGroupedText =
#include "templates/gemm/grouped.cuh.inc"
    ;
constexpr std::string_view kConsumerText =
#include "templates/gemm/consumer.cuh.inc"
    ;

std::string constants_of(const Configuration& c) {
  return str("constexpr int kTileColumns = ", c.tile_columns, ", kCluster = ", c.cluster,
             ", kParts = ", c.parts, ", kPartRun = ", c.part_run,
             ", kTermsInElement = ", c.terms_in_element(),
             ";\nconstexpr bool kIsGrouped = ", c.is_grouped,
             ", kIsWeightGradient = ", c.is_grouped_weight_gradient, ", kSplits = ", c.splits,
             ", kTermsAcrossA = ", c.terms_across_a, ", kTermsAcrossB = ", c.terms_across_b,
             ", kGathersA = ", c.gathers_a, ", kGathersB = ", c.gathers_b,
             ", kHasBias = ", c.has_bias, ";\nusing Result = ", c.result, ";\n");
}

std::string source_of(const Configuration& c, const std::string& name, const std::string& epilogue,
                      bool general) {
  return str("#define KERNEL_NAME ", name, "\n#define CLUSTER",
             c.cluster > 1 ? str(" __cluster_dims__(", c.cluster, ", 1, 1)") : "", '\n',
             hopper_source(c.element, {c.tile_columns}, c.float8), kParametersText,
             "namespace gemm {\n", constants_of(c), "constexpr bool kIsGeneral = ", general,
             ";\n}\n", kEpilogueText, epilogue, kProducerText,
             c.is_grouped ? kGroupedText : kDenseText, kConsumerText);
}

Instance instantiate(const ClaimedNode& claimed, const Options& options) {
  using G = GroupedArgument;
  const Type& type = claimed.node.type();
  const Target& target = options.target(type.device);
  const Configuration c = configure(claimed, target);
  const EpilogueSource epilogue = print_epilogue(claimed.epilogue, false);
  const std::string name =
      str("hotpass_", c.is_grouped ? "grouped_" : "", "gemm_",
          c.is_grouped_weight_gradient ? "wgrad_" : "", c.gathers_a || c.gathers_b ? "gather_" : "",
          c.float8 ? str(c.float8->a, '_', c.float8->b, '_') : "",
          hash_text(constants_of(c) + epilogue.text) % 10000);
  auto routine = std::make_shared<const Routine>(
      Routine{name, source_of(c, name, epilogue.text, false), type.device, true,
              [c, name, hook = claimed.epilogue](Variant) {
                return source_of(c, name, print_epilogue(hook, true).text, true);
              }});

  Instance instance{.kind = WorkKind::matmul,
                    .name = name,
                    .routines = {routine},
                    .operands = {kFirstBuffer, Instance::Operand{}},
                    .launcher = make_launcher(c, epilogue, target.processors)};
  auto& operands = instance.operands;
  operands[kA] = {claimed.place(0), true};
  operands[kB] = {claimed.place(1), true};
  Shape a = claimed.node.value(0)->type.sizes;
  if (c.is_grouped) {
    operands[kEnds] = {claimed.place(G::ends)};
    operands[kIndexOfA] = {claimed.place(G::a_index)};
    operands[kIndexOfB] = {claimed.place(G::b_index)};
    if (c.gathers_a) a[c.terms_across_a ? 0 : 1] = operands[kIndexOfA].place.type.sizes[0];
  } else {
    operands[kBias] = {claimed.place(2), c.has_bias};
  }
  if (claimed.node.op == Op::scaled_matmul) {
    operands[kScaleOfA] = {claimed.place(ScaledArgument::a_scale)};
    operands[kScaleOfB] = {claimed.place(ScaledArgument::b_scale)};
  }
  for (int buffer : epilogue.buffers) {
    const DType dtype = std::ranges::find_if(claimed.epilogue.code, [&](const Instruction& i) {
                          return i.is_access() && i.buffer == buffer;
                        })->dtype;
    operands.push_back({{buffer, {.dtype = dtype, .device = type.device}}});
  }
  instance.scalars = {a[0], claimed.epilogue.columns, a[1] / c.terms_in_element(),
                      claimed.part_distance, index_magnitude(claimed.epilogue)};
  instance.scalars.insert(instance.scalars.end(), epilogue.sizes.begin(), epilogue.sizes.end());
  instance.flops = 2 * a[0] * a[1] * type.sizes.back();
  if (c.float8) instance.shapes = {a, claimed.node.value(1)->type.sizes};
  return instance;
}

/// TMA reads rows of whole 16 bytes.
bool suits_tma(const Type& matrix) {
  const int inner = matrix.strides[1] == 1 ? 1 : 0;
  const int elements = 16 / size_of(matrix.dtype);
  return matrix.strides[inner] == 1 && proves_multiple(matrix.sizes[inner], elements) &&
         proves_multiple(matrix.strides[1 - inner], elements) && has_aligned_rows(matrix, inner) &&
         proves_nonneg(matrix.strides[1 - inner] - matrix.sizes[inner]);
}

bool has_library(const Node& node, const Options& options) {
  return node.op != Op::grouped_matmul && options.uses(Optimization::gemm_library);
}

/// Our sums never leave the tensor cores, and they would start from the bias before they are
/// scaled.
bool suits_float8(const Node& node) {
  return node.op == Op::scaled_matmul && is_half(node.type().dtype) &&
         node.value(ScaledArgument::bias) == nullptr &&
         node.arguments[ScaledArgument::fast_accumulation].as<bool>();
}

bool is_dense_on_hopper(const Node& node, const Options& options) {
  const bool is_plain =
      node.op == Op::matmul && node.type().rank() == 2 && node.operands.size() <= 3;
  if (!is_plain && !suits_float8(node)) return false;
  const Type& result = node.type();
  const Type& a = node.value(0)->type;
  const Value* bias = node.value(2);
  if (!options.target(result.device).has_wgmma() || !options.uses(Optimization::dense_gemm_kernel))
    return false;
  // Nothing may be timed for deterministic results, and cuBLASLt is there only on a real GPU.
  if (has_library(node, options) && (options.deterministic || !result.device.is_cuda()))
    return false;
  return is_narrow_float(a.dtype) && suits_tma(a) && suits_tma(node.value(1)->type) &&
         proves_nonneg(a.sizes[1] - 1) && proves_nonneg(result.sizes[1] - 1) &&
         proves_multiple(result.sizes[1], kRun) && same_layout(result, dense(result)) &&
         (bias == nullptr || (bias->type.rank() == 1 && bias->type.dtype == a.dtype));
}

bool claims(const Node& node, const Options& options) {
  return is_grouped_on_hopper(node, options) || is_dense_on_hopper(node, options);
}

/// The two parts must lie in one staging buffer, and their runs in whole panels or within one.
bool pairs(const Node& node, Expr distance) {
  const Expr width = node.type().sizes.back();
  if (node.type().rank() != 2 || !is_half(node.type().dtype) || !proves_multiple(distance, kRun))
    return false;
  const int64_t known = distance.constant().value_or(0);
  return 2 * distance == width || (known > 0 && proves_multiple(width, 2 * known) &&
                                   (known % kPanelColumns == 0 || kPanelColumns % known == 0));
}

constexpr EpilogueRules kEpilogueRules{pairs, accepts_epilogue, has_library};

} // namespace
} // namespace cuda::gemm

extern const KernelTemplate kGemm{.pass_name = "lower-groups",
                                  .lower = lower_groups,
                                  .claims = cuda::gemm::claims,
                                  .instantiate = cuda::gemm::instantiate,
                                  .epilogue = &cuda::gemm::kEpilogueRules,
                                  .bounds_indices = true};

} // namespace hotpass
