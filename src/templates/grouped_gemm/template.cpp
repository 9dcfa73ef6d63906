#include "templates/grouped_gemm/template.h"

#include <algorithm>

#include "support/error.h"
#include "support/hash.h"
#include "templates/grouped_gemm/lower.h"

namespace hotpass::cuda {
namespace {

constexpr std::string_view kPreludeText =
#include "cuda/codegen/prelude.cuh.inc"
    ;
constexpr std::string_view kGroupedParametersText =
#include "templates/grouped_gemm/parameters.cuh.inc"
    ;
constexpr std::string_view kEpilogueText =
#include "templates/grouped_gemm/epilogue.cuh.inc"
    ;
constexpr std::string_view kProducerText =
#include "templates/grouped_gemm/producer.cuh.inc"
    ;
constexpr std::string_view kConsumerText =
#include "templates/grouped_gemm/consumer.cuh.inc"
    ;

static_assert(kMostHopperGroups == grouped::kMostGroups);

/// The kernel counts rows, tiles and the bytes of a row in 32 bits.
constexpr int64_t kMostCounted = int64_t{1} << 30;

int counted(int64_t count) {
  HOTPASS_CHECK(count >= 0 && count <= kMostCounted, "a grouped GEMM cannot take a size of ",
                count);
  return static_cast<int>(count);
}

/// The map's third axis has `count` positions, `stride` elements apart.
grouped::Factor factor_for(const GroupedFactor& from, int box_rows, int64_t count, int64_t stride) {
  HOTPASS_CHECK(reinterpret_cast<uintptr_t>(from.data) % 16 == 0 &&
                    (from.columns | from.row_stride | stride) % 8 == 0,
                "a grouped GEMM needs every row of its factors aligned to 16 bytes");
  grouped::Factor factor{.index = from.index,
                         .data = static_cast<const char*>(from.data),
                         .row_bytes = static_cast<unsigned>(counted(2 * from.row_stride)),
                         .rows = static_cast<unsigned>(counted(from.rows))};
  if (from.index != nullptr) return factor;
  const auto word = [](int64_t value) { return static_cast<uint64_t>(value); };
  factor.map = map_tensor(from.data, {word(from.columns), factor.rows, word(count), 1},
                          {factor.row_bytes, word(2 * stride), word(2 * stride)}, box_rows);
  return factor;
}

} // namespace

std::string grouped_name(const GroupedVariant& variant) {
  return str("hotpass_grouped_gemm_", variant.form == GroupedVariant::outer ? "outer_" : "",
             variant.gathers_a || variant.gathers_b ? "gather_" : "",
             hash_text(str(static_cast<int>(variant.form), variant.gathers_a, variant.epilogue)) %
                 10000);
}

std::string grouped_source(const GroupedVariant& variant) {
  return str("#define KERNEL_NAME ", grouped_name(variant),
             "\nconstexpr int kAcross = 32, kDown = 1, kParts = ", variant.parts,
             ";\nconstexpr bool kIsWeightGradient = ", variant.form == GroupedVariant::outer,
             ", kTermsAcrossB = ", variant.form == GroupedVariant::rows_transposed,
             ", kGathersA = ", variant.gathers_a, ", kGathersB = ", variant.gathers_b, ";\n",
             kPreludeText, "using Element = ", variant.element == Element::f16 ? "f16" : "bf16",
             ";\n", hopper_source(variant.element), kGroupedParametersText, kEpilogueText,
             "namespace grouped {\n", variant.epilogue, "}\n", kProducerText, kConsumerText);
}

GroupedProduct::GroupedProduct(const GroupedVariant& variant, const Module& module)
    : form_(variant.form), parts_(variant.parts),
      multiprocessors_(device_info(module.device()).multiprocessors),
      function_(module.function(grouped_name(variant))) {}

void GroupedProduct::run(const GroupedArguments& arguments, Stream stream) const {
  using namespace grouped;
  const auto& [a, b, ends, groups, rows, accesses, counter] = arguments;
  HOTPASS_CHECK(groups <= kMostGroups && std::ssize(accesses) <= kMostAccesses,
                "a grouped GEMM cannot take ", groups, " groups and ", accesses.size(),
                " operands of its epilogue");
  const bool is_transposed = form_ == GroupedVariant::rows_transposed;
  const int part_columns = kTileColumns / parts_;
  Parameters parameters{.ends = ends,
                        .groups = counted(groups),
                        .rows = counted(rows),
                        .a_columns = counted(a.columns),
                        .width = counted((is_transposed ? b.rows : b.columns) / parts_),
                        .tile_counter = static_cast<unsigned*>(counter)};
  std::ranges::transform(accesses, parameters.accesses, [](const GroupedAccess& access) {
    return Access{static_cast<char*>(access.data),
                  static_cast<unsigned>(counted(access.row_bytes))};
  });
  int64_t tiles = divide_up(parameters.width, part_columns);
  if (form_ == GroupedVariant::outer) {
    // The third axis moves by one row, to the beginning of a group.
    parameters.a = factor_for(a, kTileK, rows + 1, a.row_stride);
    parameters.b = factor_for(b, kTileK, rows + 1, b.row_stride);
    tiles *= counted(groups * a.columns) / a.columns * divide_up(a.columns, kTileRows);
    clear_word(counter, stream);
  } else {
    parameters.a = factor_for(a, kTileRows, 1, a.row_stride);
    parameters.b = factor_for(b, is_transposed ? part_columns : kTileK, groups, b.batch_stride);
    tiles *= divide_up(rows, kTileRows) + groups; // At most.
  }
  const Dim grid{static_cast<unsigned>(std::min(counted(tiles), multiprocessors_))};
  launch(dependent_call(function_, grid, kThreads, kSharedBytes, parameters), stream);
}

} // namespace hotpass::cuda
