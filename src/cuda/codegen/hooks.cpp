#include "cuda/codegen/hooks.h"

namespace hotpass::cuda {

std::string HookPrinter::declare(Id id) const {
  return str("    ", register_type(code_[id].dtype), ' ', array(id), "[kRun]; ");
}

std::string HookPrinter::define(Id id, std::string_view value) const {
  return str(declare(id), "EACH(l, kRun) ", element(id), " = ", value, ";\n");
}

std::string HookPrinter::arithmetic(const Instruction& i) const {
  if (i.code == Code::constant) return literal(i.number, i.dtype);
  std::array<std::string, 3> operands;
  size_t count = 0;
  for (; count < operands.size() && i.operands[count] != kNone; ++count)
    operands[count] = element(i.operands[count]);
  // Templates are compiled with contraction on, and these never become a fused multiply-add.
  if (i.code == Code::math && i.math == Math::mul && is_float(i.dtype)) {
    return str(i.dtype == DType::f32 ? "__fmul_rn(" : "__dmul_rn(", operands[0], ", ", operands[1],
               ')');
  }
  if (i.code == Code::random)
    return str("::uniform(", operands[0], ", ", operands[1], ", ", operands[2], ')');
  return expression({i}, code_[i.operands[count - 1]].dtype, operands);
}

std::string HookPrinter::print(const Binding& bind, const std::function<bool(Id)>& wanted) const {
  std::string text;
  for (Id id = 0; id < std::ssize(code_); ++id) {
    if (wanted && !wanted(id)) continue;
    const Instruction& i = code_[id];
    bool is_arithmetic = i.code == Code::constant || i.code == Code::math ||
                         i.code == Code::random || i.code == Code::quotient ||
                         i.code == Code::remainder;
    text += is_arithmetic ? define(id, arithmetic(i)) : bind(id, i);
  }
  return text;
}

} // namespace hotpass::cuda
