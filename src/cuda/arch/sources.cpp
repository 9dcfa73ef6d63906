#include "cuda/arch/sources.h"

#include "cuda/codegen/codegen.h"
#include "support/text.h"

namespace hotpass::cuda {
namespace {

constexpr std::string_view kBlocksText =
#include "cuda/arch/blocks.cuh.inc"
    ;
constexpr std::string_view kWarpInstructionsText =
#include "cuda/arch/warp_instructions.cuh.inc"
    ;
constexpr std::string_view kWarpTilesText =
#include "cuda/arch/warp_tiles.cuh.inc"
    ;
constexpr std::string_view kHopperInstructionsText =
#include "cuda/arch/hopper_instructions.cuh.inc"
    ;
constexpr std::string_view kHopperTilesText =
#include "cuda/arch/hopper_tiles.cuh.inc"
    ;
constexpr std::string_view kHopperPipelineText =
#include "cuda/arch/hopper_pipeline.cuh.inc"
    ;

/// `wgmma` names each register of its result, so every width needs functions of its own: one with
/// the left operand in shared memory, and one with it in registers.
std::string wgmma_functions(int width) {
  const int count = width / 2;
  const Order values = row_major(count);
  const std::string results = join(values, ", ", [](int i) { return str("\"+f\"(d[", i, "])"); });
  auto operand = [&](int k) { return str('%', count + k); };
  auto function = [&](std::string_view flags, std::string_view a, const std::string& operands,
                      std::string_view inputs) {
    return str("template <", flags, "> DEVICE void wgmma(float (&d)[", count, "], ", a,
               ", u64 b, int accumulate) {\n  asm volatile(\"{ .reg .pred add; setp.ne.b32 add, ",
               operand(0), ", 0; wgmma.mma_async.sync.aligned.m64n", width,
               "k16.f32.\" ELEMENT \".\" ELEMENT \" {",
               join(values, ",", [](int i) { return str('%', i); }), "}, ", operands,
               "; }\"\n    : ", results,
               "\n    : \"r\"(accumulate), \"l\"(b), \"n\"(kTransposesB), ", inputs, ");\n}\n");
  };
  return function("int kTransposesA, int kTransposesB", "u64 a",
                  str(operand(3), ", ", operand(1), ", add, 1, 1, ", operand(4), ", ", operand(2)),
                  R"("l"(a), "n"(kTransposesA))") +
         function("int kTransposesB", "const u32* a",
                  str('{', join(std::array{3, 4, 5, 6}, ",", operand), "}, ", operand(1),
                      ", add, 1, 1, ", operand(2)),
                  R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))");
}

/// The same for 32 terms of float8, which take the bytes of 16 others. It cannot transpose them.
std::string float8_wgmma_function(int width, Float8Factors factors) {
  const int count = width / 2;
  const Order values = row_major(count);
  auto name = [](DType dtype) { return to_string(dtype).substr(2); };
  return str(
      "template <int, int> DEVICE void wgmma(float (&d)[", count,
      "], u64 a, u64 b, int accumulate) {\n  asm volatile(\"{ .reg .pred add; setp.ne.b32 add, %",
      count, ", 0; wgmma.mma_async.sync.aligned.m64n", width, "k32.f32.", name(factors.a), '.',
      name(factors.b), " {", join(values, ",", [](int i) { return str('%', i); }), "}, %",
      count + 1, ", %", count + 2, ", add, 1, 1; }\"\n    : ",
      join(values, ", ", [](int i) { return str("\"+f\"(d[", i, "])"); }),
      "\n    : \"r\"(accumulate), \"l\"(a), \"l\"(b));\n}\n");
}

} // namespace

std::string warp_source(DType element) {
  return str("constexpr int kAcross = 32, kDown = 1;\n", prelude(), "using Element = ", element,
             ";\n#define ELEMENT \"", element, "\"\n#define DEVICE INLINE\n",
             "struct alignas(64) TensorMap { u64 opaque[16]; };\n", kBlocksText,
             kWarpInstructionsText, kWarpTilesText);
}

std::string hopper_source(DType element, const std::set<int>& widths,
                          std::optional<Float8Factors> float8) {
  auto functions = [&](int width) {
    return float8 ? float8_wgmma_function(width, *float8) : wgmma_functions(width);
  };
  return str(warp_source(element), kHopperInstructionsText,
             "#ifdef __CUDA_ARCH__\nnamespace hopper {\n", join(widths, "", functions),
             "}\n#endif\n", kHopperTilesText, kHopperPipelineText);
}

} // namespace hotpass::cuda
