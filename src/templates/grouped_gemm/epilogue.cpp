#include "templates/grouped_gemm/epilogue.h"

#include "cuda/codegen/expressions.h"
#include "kernel/epilogue.h"
#include "templates/grouped_gemm/template.h"

namespace hotpass::cuda {
namespace {

static_assert(kEpilogueColumns == grouped::kTileColumns &&
              kMostEpilogueAccesses == grouped::kMostAccesses);

std::string name_of(Id id) { return str('v', id); }

std::string arithmetic(const Kernel& kernel, const Instruction& i) {
  if (i.code == Code::constant) return literal(i.number, i.dtype);
  std::array<std::string, 3> operands;
  size_t arity = info(i.math).arity;
  for (size_t k = 0; k < arity; ++k) operands[k] = name_of(i.operands[k]) + "[l]";
  // Unlike `*`, this is never contracted into a fused multiply-add.
  if (i.math == Math::mul && is_float(i.dtype))
    return str(i.dtype == DType::f32 ? "__fmul_rn(" : "__dmul_rn(", operands[0], ", ", operands[1],
               ')');
  return expression({i}, kernel.code[i.operands[arity - 1]].dtype, operands);
}

/// The run that a store writes. One that is already as memory has it is not opened and packed
/// again.
std::string stored_run(const Kernel& kernel, Id value) {
  const Instruction& i = kernel.code[value];
  if (i.code == Code::product) return str("product[", i.buffer, ']');
  bool rounds = i.code == Code::math && i.math == Math::convert && is_half(i.dtype);
  return str("Run<", i.dtype, ">::of(", name_of(rounds ? i.operands[0] : value), ')');
}

} // namespace

std::string epilogue_source(const Kernel& epilogue) {
  std::string members;
  std::string fetches;
  std::string announcements;
  std::string body;
  int accesses = 0;
  bool is_light = true;
  for (Id id = 0; id < std::ssize(epilogue.code); ++id) {
    const Instruction& i = epilogue.code[id];
    std::string name = name_of(id);
    std::string declared = str("    ", register_type(i.dtype), ' ', name, "[kRun]; ");
    auto next_access = [&] { return str("(at[", accesses++, "], spot"); };
    switch (i.code) {
    case Code::product: body += str(declared, "product[", i.buffer, "].open(", name, ");\n"); break;
    case Code::load: {
      std::string type =
          str(uses_variable(position_of(epilogue, i), kColumn) ? "Run<" : "Single<", i.dtype, '>');
      std::string access = next_access();
      members += str("  ", type, " in", id, ";\n");
      fetches += str("    in", id, ".fetch", access, ");\n");
      announcements += str("    ", type, "::prefetch_inputs", access, ");\n");
      body += str(declared, "in", id, ".open(", name, ");\n");
      is_light = false;
      break;
    }
    case Code::constant:
    case Code::math:
      body += str(declared, "EACH(l, kRun) ", name, "[l] = ", arithmetic(epilogue, i), ";\n");
      is_light &= i.code == Code::constant || i.math == Math::convert;
      break;
    case Code::store:
      body += i.level == Level::row ? str("    sum.begin", next_access(), ", ",
                                          name_of(epilogue.code[i.operands[1]].operands[0]), ");\n")
                                    : str("    ", stored_run(epilogue, i.operands[1]), ".write",
                                          next_access(), ");\n");
      break;
    default: break; // A position, or the sum, which its store deals with.
    }
  }
  return str("struct Epilogue {\n  static constexpr bool kIsLight = ", is_light,
             ", kSums = ", epilogue.has(Code::reduce_row), ";\n", members,
             "  DEVICE void fetch(const Access* at, Spot spot) {\n", fetches, "  }\n",
             "  static DEVICE void prefetch_inputs(const Access* at, Spot spot) {\n", announcements,
             "  }\n",
             "  DEVICE void apply(const Access* at, Spot spot, const Run<Element>* product, "
             "RowSum& sum) const {\n",
             body, "  }\n};\n");
}

} // namespace hotpass::cuda
