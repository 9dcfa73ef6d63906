#include "templates/grouped_gemm/epilogue.h"

#include "cuda/codegen/hooks.h"
#include "kernel/hook.h"
#include "passes/placement.h"
#include "templates/grouped_gemm/parameters.h"

namespace hotpass::cuda {
namespace {

/// The accumulators leave few registers, and there are few warps to share the work.
constexpr int kMostLoadedBytes = 6, kMostCost = 160, kCostliestMath = 16;

/// A lane reaches 8 columns at once, or one value for its row.
bool can_access(const Kernel& epilogue, const Instruction& i, Device device) {
  bool is_load = i.code == Code::load;
  auto overwrites = [&](const Instruction& other) {
    return other.code == Code::store && other.buffer == i.buffer;
  };
  if (is_load ? i.operands[1] != kNone || std::ranges::any_of(epilogue.code, overwrites)
              : i.scattered) {
    return false;
  }
  std::optional<Place> place = strided_place(epilogue, i, device);
  if (!place) return false;
  if (place->type.strides[1] == 0) return is_load || i.level == Level::row;
  return place->type.strides[1] == 1 && size_of(i.dtype) >= 2 && has_aligned_rows(place->type, 1);
}

/// The run that a store writes. One that is already as memory has it is not unpacked and packed.
std::string stored_run(const Kernel& epilogue, Id value) {
  const Instruction& i = epilogue.code[value];
  if (i.code == Code::input) return str("result[", i.buffer, ']');
  bool rounds = i.code == Code::math && i.math == Math::convert && is_half(i.dtype);
  return str("Run<", i.dtype, ">::of(", HookPrinter::array(rounds ? i.operands[0] : value), ')');
}

/// Whether it only rounds and stores.
bool is_light(const Kernel& epilogue) {
  return std::ranges::none_of(epilogue.code, [](const Instruction& i) {
    return i.code == Code::load || (i.code == Code::math && i.math != Math::convert);
  });
}

} // namespace

std::string_view epilogue_refusal(const Kernel& epilogue, Device device) {
  int cost = 0;
  int loaded_bytes = 0;
  auto is_position = [&](Id id) { return id != kNone && epilogue.code[id].code == Code::index; };
  for (const Instruction& i : epilogue.code) {
    bool is_sum = i.code == Code::reduce_row && i.math == Math::add && i.dtype == DType::f32;
    if (std::any_of(i.operands.begin() + (i.is_access() ? 1 : 0), i.operands.end(), is_position))
      return "it computes with positions";
    if (i.is_access()) {
      if (!can_access(epilogue, i, device)) return "it reaches memory that is not in aligned rows";
      if (i.code == Code::load && uses_variable(position_of(epilogue, i), kColumn))
        loaded_bytes += size_of(i.dtype);
    } else if (i.code == Code::math && info(i.math).cost <= kCostliestMath) {
      cost += info(i.math).cost;
    } else if (i.code != Code::constant && i.code != Code::index && i.code != Code::input &&
               !is_sum) {
      return "it has an operation that would hold up the tensor cores";
    }
  }
  if (cost > kMostCost) return "its arithmetic would hold up the tensor cores";
  bool fits =
      loaded_bytes <= kMostLoadedBytes &&
      std::ranges::count_if(epilogue.code, &Instruction::is_access) <= grouped::kMostAccesses;
  return fits ? "" : "its operands would not fit in registers";
}

std::string epilogue_source(const Kernel& epilogue) {
  const HookPrinter printer(epilogue.code);
  std::string members;
  std::string fetches;
  std::string prefetches;
  int accesses = 0;
  std::string body = printer.print([&](Id id, const Instruction& i) -> std::string {
    std::string array = HookPrinter::array(id);
    if (i.code == Code::input)
      return str(printer.declare(id), "result[", i.buffer, "].open(", array, ");\n");
    if (!i.is_access()) return ""; // A position, or the sum, which its store deals with.
    std::string access = str("(at[", accesses++, "], spot");
    if (i.code == Code::store && i.level == Level::row) {
      return str("    sum.begin", access, ", ",
                 HookPrinter::array(epilogue.code[i.operands[1]].operands[0]), ");\n");
    }
    if (i.code == Code::store)
      return str("    ", stored_run(epilogue, i.operands[1]), ".write", access, ");\n");
    std::string type =
        str(uses_variable(position_of(epilogue, i), kColumn) ? "Run<" : "Single<", i.dtype, '>');
    members += str("  ", type, " in", id, ";\n");
    fetches += str("    in", id, ".fetch", access, ");\n");
    prefetches += str("    ", type, "::prefetch_inputs", access, ");\n");
    return str(printer.declare(id), "in", id, ".open(", array, ");\n");
  });
  return str("struct Epilogue {\n  static constexpr bool kIsLight = ", is_light(epilogue),
             ", kSums = ", epilogue.has(Code::reduce_row), ";\n", members,
             "  DEVICE void fetch(const Access* at, Spot spot) {\n", fetches, "  }\n",
             "  static DEVICE void prefetch_inputs(const Access* at, Spot spot) {\n", prefetches,
             "  }\n",
             "  DEVICE void apply(const Access* at, Spot spot, const Run<Element>* result, "
             "RowSum& sum) const {\n",
             body, "  }\n};\n");
}

} // namespace hotpass::cuda
