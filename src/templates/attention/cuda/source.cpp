#include "templates/attention/cuda/source.h"

namespace hotpass::cuda {
namespace {

constexpr std::string_view kParametersText =
#include "templates/attention/cuda/parameters.cuh.inc"
    ;
constexpr std::string_view kCommonText =
#include "templates/attention/cuda/common.cuh.inc"
    ;
constexpr std::string_view kDropoutText =
#include "templates/attention/cuda/dropout.cuh.inc"
    ;
constexpr std::string_view kMasksText =
#include "templates/attention/cuda/masks.cuh.inc"
    ;
constexpr std::string_view kWalkText =
#include "templates/attention/cuda/walk.cuh.inc"
    ;
constexpr std::string_view kHookSupportText =
#include "templates/attention/cuda/hook_support.cuh.inc"
    ;
constexpr std::string_view kScoresText =
#include "templates/attention/cuda/scores.cuh.inc"
    ;
constexpr std::string_view kSoftmaxText =
#include "templates/attention/cuda/softmax.cuh.inc"
    ;
constexpr std::string_view kDerivativeText =
#include "templates/attention/cuda/derivative.cuh.inc"
    ;
constexpr std::string_view kHopperProducerText =
#include "templates/attention/cuda/hopper_producer.cuh.inc"
    ;
constexpr std::string_view kHopperForwardText =
#include "templates/attention/cuda/hopper_forward.cuh.inc"
    ;
constexpr std::string_view kHopperBackwardText =
#include "templates/attention/cuda/hopper_backward.cuh.inc"
    ;
constexpr std::string_view kAmpereFloat32Text =
#include "templates/attention/cuda/ampere_float32.cuh.inc"
    ;
constexpr std::string_view kAmpereTilesText =
#include "templates/attention/cuda/ampere_tiles.cuh.inc"
    ;
constexpr std::string_view kAmpereForwardText =
#include "templates/attention/cuda/ampere_forward.cuh.inc"
    ;
constexpr std::string_view kAmpereBackwardText =
#include "templates/attention/cuda/ampere_backward.cuh.inc"
    ;
constexpr std::string_view kPrepareText =
#include "templates/attention/cuda/prepare.cuh.inc"
    ;
constexpr std::string_view kFinishText =
#include "templates/attention/cuda/finish.cuh.inc"
    ;

/// What every kernel starts with. With `wgmma`, `widths` are those of the results of its matmuls.
std::string preamble(const AttentionVariant& v, std::string_view name, bool has_wgmma,
                     const std::set<int>& widths) {
  const DType element = is_half(v.element) ? v.element : DType::bf16; // Of the tensor cores.
  return str("#define KERNEL_NAME ", name, has_wgmma ? "\n#define HAS_WGMMA\n" : "\n",
             is_half(v.element) ? "" : "#define IS_FLOAT32\n", "#define kName \"", name, "\"\n",
             has_wgmma ? hopper_source(element, widths) : warp_source(element),
             "constexpr int kQkWidth = ", v.qk_width, ", kValueWidth = ", v.value_width,
             ";\nconstexpr bool kIsBfloat16 = ", v.element == DType::bf16, ";\n", kParametersText,
             kCommonText);
}

std::string constants(const AttentionVariant& v, const AttentionPass& p) {
  const Expr columns = p.by_keys ? v.queries : v.keys;
  // Only hooks care, and other kernels are to be shared by all lengths.
  const bool has_hooks = v.hooks.mask_mod || v.hooks.score_mod;
  const std::pair<std::string_view, bool> flags[] = {
      {"kIsForward", p.is_forward},
      {"kByKeys", p.by_keys},
      {"kGivesQ", p.gives_q},
      {"kGivesK", p.gives_k},
      {"kGivesV", p.gives_v},
      {"kKeyMask", v.has_key_mask},
      {"kDocuments", v.has_documents},
      {"kClasses", v.has_classes},
      {"kSinks", v.has_sinks && p.is_forward},
      {"kDropout", v.has_dropout},
      {"kIsRagged", has_hooks && !proves_multiple(columns, p.columns)},
      {"kKeepsQueries", p.keeps_queries},
      {"kFollowsPass", p.follows_pass},
      {"kPrecedesPass", p.precedes_pass}};
  const std::pair<std::string_view, int> numbers[] = {{"kRows", p.rows},
                                                      {"kColumns", p.columns},
                                                      {"kStripColumns", p.strip_columns()},
                                                      {"kLoaders", p.has_wgmma ? 128 : p.threads()},
                                                      {"kQkStages", p.qk_stages},
                                                      {"kValueStages", p.value_stages},
                                                      {"kQueryPartColumns", p.query_part_columns},
                                                      {"kStagingPanels", p.staging_panels},
                                                      {"kProducerRegisters", p.producer_registers},
                                                      {"kStrips", p.strips},
                                                      {"kSlices", p.slices},
                                                      {"kQkSlice", p.qk_slice},
                                                      {"kValueSlice", p.value_slice},
                                                      {"kRequestedBytes", p.shared_bytes}};
  auto definition = [](const auto& entry) { return str(entry.first, " = ", entry.second); };
  return str("constexpr bool ", join(flags, ", ", definition), ";\nconstexpr int ",
             join(numbers, ", ", definition), ";\n");
}

std::string name_of(const AttentionPass& p) {
  if (p.is_forward) return "hotpass_flash_forward";
  if (p.by_keys && p.gives_q) return "hotpass_flash_backward";
  return str("hotpass_flash_backward_", p.gives_q ? "q" : "", p.gives_k ? "k" : "",
             p.gives_v ? "v" : "");
}

Routine small_routine(const AttentionVariant& variant, bool has_wgmma, const std::string& name,
                      std::string_view text) {
  return {name, str(preamble(variant, name, has_wgmma, {16}), text), variant.device, true};
}

} // namespace

Routine attention_routine(const AttentionVariant& variant, const AttentionPass& pass,
                          const HookSource& hooks) {
  auto padded = [](Expr width) { return static_cast<int>(round_up(width, 16).hint()); };
  const std::string name = name_of(pass);
  const std::set<int> widths{pass.columns, pass.query_part_columns, padded(variant.qk_width),
                             padded(variant.value_width)};
  std::string text = str(preamble(variant, name, pass.has_wgmma, widths), constants(variant, pass),
                         kHookSupportText, hooks.text, kMasksText, kDropoutText, kWalkText,
                         kScoresText, pass.is_forward ? kSoftmaxText : kDerivativeText);
  text += pass.has_wgmma
              ? str(kHopperProducerText, pass.is_forward ? kHopperForwardText : kHopperBackwardText)
              : str(is_half(variant.element) ? "" : kAmpereFloat32Text, kAmpereTilesText,
                    pass.is_forward ? kAmpereForwardText : kAmpereBackwardText);
  return {name, std::move(text), variant.device, true};
}

Routine prepare_routine(const AttentionVariant& variant, bool has_wgmma) {
  return small_routine(
      variant, has_wgmma, "hotpass_flash_prepare",
      str("constexpr bool kHasRemainder = ", variant.hooks.score_mod && is_half(variant.element),
          ";\n", kPrepareText));
}

Routine finish_routine(const AttentionVariant& variant, bool has_wgmma) {
  return small_routine(variant, has_wgmma, "hotpass_flash_finish", kFinishText);
}

} // namespace hotpass::cuda
