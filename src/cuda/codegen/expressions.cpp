#include "cuda/codegen/expressions.h"

#include <bit>
#include <cmath>

namespace hotpass::cuda {
namespace {

std::string conversion(DType from, DType to, const std::string& x) {
  if (to == DType::boolean) return x + " != 0";
  if (is_narrow_float(to)) return str(to, "::round(", x, ')');
  // Torch takes a float to a narrow integer through a wide one, so that it wraps.
  if (is_float(from) && size_of(to) < 4) return str(to, "(i64(", x, "))");
  return str(to, '(', x, ')');
}

const char* operator_of(Math math) {
  switch (math) {
  case Math::eq: return " == ";
  case Math::ne: return " != ";
  case Math::lt: return " < ";
  case Math::le: return " <= ";
  case Math::add: return " + ";
  case Math::sub: return " - ";
  case Math::mul: return " * ";
  case Math::div: return " / ";
  case Math::bit_and: return " & ";
  case Math::bit_or: return " | ";
  case Math::bit_xor: return " ^ ";
  case Math::shift_left: return " << ";
  case Math::shift_right: return " >> ";
  default: return nullptr;
  }
}

} // namespace

std::string literal(Scalar number, DType dtype) {
  if (dtype == DType::boolean) return str(!equals(number, 0));
  if (const auto* whole = std::get_if<int64_t>(&number)) {
    if (dtype == DType::i32 && *whole >= 0) return str(*whole);
    return *whole < -kUnbounded ? "i64(1ull << 63)" : str(dtype, '(', *whole, ')');
  }
  double real = std::get<double>(number);
  if (!std::isfinite(real)) {
    return str(register_type(dtype), "(bit_cast<f32>(",
               std::bit_cast<uint32_t>(static_cast<float>(real)), "u))");
  }
  std::string text = dtype == DType::f64 ? str(real) : str(static_cast<float>(real));
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  if (dtype != DType::f64) text += 'f';
  return std::signbit(real) ? str('(', text, ')') : text;
}

const char* combiner(Math math) {
  return math == Math::add ? "Add" : math == Math::mul ? "Mul" : math == Math::min ? "Min" : "Max";
}

std::string expression(const Operation& op, DType input,
                       const std::array<std::string, 3>& operands) {
  const auto& [a, b, c] = operands;
  std::string unsigned_type = size_of(input) == 8 ? "u64" : "u32";
  auto as_unsigned = [&](const char* symbol) {
    return str(op.dtype, '(', unsigned_type, '(', a, ')', symbol, b, ')');
  };
  if (op.code != Code::math) return as_unsigned(op.code == Code::quotient ? " / " : " % ");
  bool is_real = is_float(input);
  switch (op.math) {
  case Math::convert: return conversion(input, op.dtype, a);
  case Math::bitcast: return str("bit_cast<", op.dtype, ">(", a, ')');
  case Math::where: return str(a, " ? ", b, " : ", c);
  case Math::second: return b;
  case Math::min: return str("minimum(", a, ", ", b, ')');
  case Math::max: return str("maximum(", a, ", ", b, ')');
  case Math::recip:
  case Math::rough_tanh:
  case Math::flushed_exp2: return str(op.math, '(', a, ')');
  case Math::neg: return is_real ? '-' + a : str(op.dtype, "(0 - ", unsigned_type, '(', a, "))");
  case Math::abs:
    if (!is_real)
      return str(op.dtype, '(', a, " < 0 ? 0 - ", unsigned_type, '(', a, ") : ", a, ')');
    break;
  case Math::div:
  case Math::rem:
    if (!is_real) return str(op.math == Math::div ? "quotient(" : "residue(", a, ", ", b, ')');
    break;
  case Math::add:
  case Math::sub:
  case Math::mul:
  case Math::shift_left:
    // Integers wrap, which C only promises for unsigned ones.
    if (!is_real) return as_unsigned(operator_of(op.math));
    break;
  default: break;
  }
  if (const char* symbol = operator_of(op.math)) return str(a, symbol, b);
  std::string name = op.math == Math::abs   ? "fabs"
                     : op.math == Math::rem ? "fmod"
                                            : to_string(op.math);
  return str(name, input == DType::f32 ? "f(" : "(",
             join(std::span(operands).first(info(op.math).arity)), ')');
}

} // namespace hotpass::cuda
