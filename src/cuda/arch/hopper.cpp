#include "cuda/arch/hopper.h"

#include "support/text.h"

namespace hotpass::cuda {
namespace {

constexpr std::string_view kBlockText =
#include "cuda/arch/hopper_block.cuh.inc"
    ;
constexpr std::string_view kInstructionsText =
#include "cuda/arch/hopper_instructions.cuh.inc"
    ;
constexpr std::string_view kHopperPipelineText =
#include "cuda/arch/hopper_pipeline.cuh.inc"
    ;

} // namespace

std::string hopper_source(DType element) {
  return str("#define ELEMENT \"", element, "\"\n",
             "struct alignas(64) TensorMap { unsigned long long opaque[16]; };\n", kBlockText,
             kInstructionsText, kHopperPipelineText);
}

} // namespace hotpass::cuda
