#include "cpu/arithmetic.h"

namespace hotpass::cpu {
namespace {

/// The nearest bf16, as the upper half of an i32.
Register round_to_bf16(Function& f, const Register& x) {
  Register bits = f.cast("bitcast", x, DType::i32);
  Register odd =
      f.binary("and", f.binary("lshr", bits, constant_like(bits, 16)), constant_like(bits, 1));
  Register rounded = f.binary("add", f.binary("add", bits, constant_like(bits, 0x7fff)), odd);
  return f.select(f.compare("fcmp uno", x, x), constant_like(bits, 0x7fc00000), rounded);
}

/// The bits of the nearest float8. An f8e4m3 saturates, and an f8e5m2 overflows to infinity.
Register round_to_float8(Function& f, const Register& x, DType dtype) {
  const bool is_e4m3 = dtype == DType::f8e4m3;
  const int bias = is_e4m3 ? 7 : 15, dropped = is_e4m3 ? 20 : 21;
  auto with = [&](std::string_view instruction, const Register& a, int number) {
    return f.binary(instruction, a, constant_like(a, number));
  };
  Register magnitude = f.intrinsic("fabs", {x});
  Register bits = f.cast("bitcast", magnitude, DType::i32);
  // Adding this power of two leaves a subnormal, rounded, in the last bits of the sum.
  Register sum = with("fadd", magnitude, 1 << (1 + dropped - bias));
  Register subnormal = with("and", f.cast("bitcast", sum, DType::i32), 0x7f);
  Register odd = with("and", with("lshr", bits, dropped), 1);
  Register rebiased = with("add", bits, (1 << (dropped - 1)) - 1 - ((127 - bias) << 23));
  Register normal = f.intrinsic("umin", {with("lshr", f.binary("add", rebiased, odd), dropped),
                                         constant_like(bits, is_e4m3 ? 0x7e : 0x7c)});
  Register code = f.select(f.compare("icmp ult", bits, constant_like(bits, (128 - bias) << 23)),
                           subnormal, normal);
  code = f.select(f.compare("fcmp uno", x, x), constant_like(bits, 0x7f), code);
  Register sign = with("and", with("lshr", f.cast("bitcast", x, DType::i32), 24), 0x80);
  return f.cast("trunc", f.binary("or", code, sign), DType::u8);
}

/// By way of an f16, whose upper half an f8e5m2 is. An f8e4m3 has one bit of exponent less.
Register widen_float8(Function& f, const Register& byte, DType dtype) {
  Register bits = f.cast("sext", byte, DType::i16);
  Register half = f.binary("shl", bits, constant_like(bits, dtype == DType::f8e5m2 ? 8 : 7));
  if (dtype == DType::f8e5m2) return {from_memory(f, half, DType::f16).text, dtype, byte.lanes};
  Register magnitude = f.binary("and", bits, constant_like(bits, 0x7f));
  half = f.select(f.compare("icmp eq", magnitude, constant_like(bits, 0x7f)),
                  f.binary("or", half, constant_like(bits, 0x4000)),
                  f.binary("and", half, constant_like(bits, ~0x4000)));
  Register small = from_memory(f, half, DType::f16);
  return {f.binary("fmul", small, constant_like(small, 256)).text, dtype, byte.lanes};
}

std::string half_type(int lanes) { return lanes == 0 ? "half" : str('<', lanes, " x half>"); }

Register conversion(Function& f, Register x, DType to) {
  DType from = widened(x.dtype);
  x.dtype = from;
  if (from == to) return x;
  if (to == DType::boolean)
    return f.compare(is_float(from) ? "fcmp une" : "icmp ne", x, constant_like(x, 0));
  if (to == DType::bf16) {
    Register bits = round_to_bf16(f, conversion(f, x, DType::f32));
    return f.cast("bitcast", f.binary("and", bits, constant_like(bits, -0x10000)), to);
  }
  if (is_narrow_float(to))
    return from_memory(f, to_memory(f, conversion(f, x, DType::f32), to), to);
  if (is_float(from) && is_float(to)) return f.cast(to == DType::f64 ? "fpext" : "fptrunc", x, to);
  if (is_float(to)) return f.cast(is_signed_integer(from) ? "sitofp" : "uitofp", x, to);
  if (is_float(from)) {
    // Out of range, LLVM's result is poison; frozen, it is whatever the processor gives, as in
    // torch.
    Register whole = f.cast("fptosi", x, to == DType::i32 ? to : DType::i64);
    whole.text = f.assign("freeze ", typed(whole));
    return conversion(f, whole, to);
  }
  if (from != DType::boolean && size_of(from) == size_of(to)) return {x.text, to, x.lanes};
  return f.cast(size_of(to) < size_of(from) ? "trunc"
                : is_signed_integer(from)   ? "sext"
                                            : "zext",
                x, to);
}

/// A processor traps on a divisor of 0, and on the least integer over -1.
Register integer_division(Function& f, Math math, const Register& a, const Register& b) {
  bool is_signed = is_signed_integer(a.dtype);
  Register traps = f.compare("icmp eq", b, constant_like(b, 0));
  if (is_signed) traps = f.binary("or", traps, f.compare("icmp eq", b, constant_like(b, -1)));
  Register safe = f.select(traps, constant_like(b, 1), b);
  if (math == Math::rem) return f.binary(is_signed ? "srem" : "urem", a, safe);
  return f.select(traps, f.binary("sub", constant_like(a, 0), a),
                  f.binary(is_signed ? "sdiv" : "udiv", a, safe));
}

Register on_integers(Function& f, Math math, const Register& a, const Register& b) {
  bool is_signed = is_signed_integer(a.dtype);
  switch (math) {
  case Math::eq: return f.compare("icmp eq", a, b);
  case Math::ne: return f.compare("icmp ne", a, b);
  case Math::lt: return f.compare(is_signed ? "icmp slt" : "icmp ult", a, b);
  case Math::le: return f.compare(is_signed ? "icmp sle" : "icmp ule", a, b);
  case Math::add:
  case Math::sub:
  case Math::mul: return f.binary(info(math).name, a, b);
  case Math::div:
  case Math::rem: return integer_division(f, math, a, b);
  case Math::neg: return f.binary("sub", constant_like(a, 0), a);
  case Math::abs: return is_signed ? f.intrinsic("smax", {a, on_integers(f, Math::neg, a, a)}) : a;
  case Math::min:
  case Math::max: return f.intrinsic(str(is_signed ? 's' : 'u', math), {a, b});
  case Math::bit_and: return f.binary("and", a, b);
  case Math::bit_or: return f.binary("or", a, b);
  case Math::bit_xor: return f.binary("xor", a, b);
  case Math::shift_left: return f.binary("shl", a, b);
  case Math::shift_right: return f.binary(is_signed ? "ashr" : "lshr", a, b);
  default: fail<InternalError>(math, " takes no integers");
  }
}

Register on_floats(Function& f, Math math, const std::vector<Register>& x) {
  const Register& a = x.front();
  const Register& b = x.back();
  switch (math) {
  case Math::eq: return f.compare("fcmp oeq", a, b);
  case Math::ne: return f.compare("fcmp une", a, b);
  case Math::lt: return f.compare("fcmp olt", a, b);
  case Math::le: return f.compare("fcmp ole", a, b);
  case Math::add:
  case Math::sub:
  case Math::mul:
  case Math::div: return f.binary(str('f', math), a, b);
  case Math::rem: return scalar_function(f, "fmod", x);
  case Math::neg: return {f.assign("fneg ", typed(a)), a.dtype, a.lanes};
  case Math::abs: return f.intrinsic("fabs", x);
  case Math::min:
  case Math::max: {
    Register unless_nan =
        f.select(f.compare(math == Math::min ? "fcmp olt" : "fcmp ogt", a, b), a, b);
    return f.select(f.compare("fcmp uno", a, a), a, unless_nan);
  }
  case Math::recip: return f.binary("fdiv", constant_like(a, 1), a);
  case Math::rsqrt: return f.binary("fdiv", constant_like(a, 1), f.intrinsic("sqrt", x));
  case Math::fma:
  case Math::floor:
  case Math::ceil:
  case Math::trunc:
  case Math::rint:
  case Math::copysign:
  case Math::sqrt: return f.intrinsic(info(math).name, x);
  default: break;
  }
  auto result = a.dtype == DType::f32 ? vector_function(f, math, a) : std::nullopt;
  return result ? *result : scalar_function(f, info(math).name, x);
}

} // namespace

Register apply(Function& f, Math math, DType dtype, const std::vector<Register>& operands) {
  if (math == Math::convert) return conversion(f, operands[0], dtype);
  if (math == Math::bitcast) return f.cast("bitcast", operands[0], dtype);
  if (math == Math::where) return f.select(operands[0], operands[1], operands[2]);
  if (math == Math::second) return operands[1];
  return is_float(operands[0].dtype) ? on_floats(f, math, operands)
                                     : on_integers(f, math, operands.front(), operands.back());
}

DType memory_type(DType dtype) {
  if (is_float8(dtype)) return DType::u8;
  return dtype == DType::boolean ? DType::u8 : is_half(dtype) ? DType::i16 : dtype;
}

Register from_memory(Function& f, const Register& bits, DType dtype) {
  if (dtype == DType::boolean) return conversion(f, bits, dtype);
  if (is_float8(dtype)) return widen_float8(f, bits, dtype);
  if (dtype == DType::bf16) {
    Register wide = f.cast("zext", bits, DType::i32);
    return f.cast("bitcast", f.binary("shl", wide, constant_like(wide, 16)), dtype);
  }
  if (dtype != DType::f16) return bits;
  std::string half = f.assign("bitcast ", typed(bits), " to ", half_type(bits.lanes));
  return {
      f.assign("fpext ", half_type(bits.lanes), ' ', half, " to ", type_name(dtype, bits.lanes)),
      dtype, bits.lanes};
}

Register to_memory(Function& f, const Register& value, DType dtype) {
  if (dtype == DType::boolean) return conversion(f, value, DType::u8);
  if (is_float8(dtype)) return round_to_float8(f, {value.text, DType::f32, value.lanes}, dtype);
  if (dtype == DType::bf16) {
    Register bits = round_to_bf16(f, value);
    return f.cast("trunc", f.binary("lshr", bits, constant_like(bits, 16)), DType::i16);
  }
  if (dtype != DType::f16) return value;
  std::string half = f.assign("fptrunc ", typed(value), " to ", half_type(value.lanes));
  return {f.assign("bitcast ", half_type(value.lanes), ' ', half, " to ",
                   type_name(DType::i16, value.lanes)),
          DType::i16, value.lanes};
}

Register scalar_function(Function& f, std::string_view name,
                         const std::vector<Register>& operands) {
  Register result{"poison", operands[0].dtype, operands[0].lanes};
  for (int k = 0; k < std::max(result.lanes, 1); ++k) {
    std::vector<Register> scalars;
    scalars.reserve(operands.size());
    for (const Register& operand : operands) scalars.push_back(f.lane(operand, k));
    Register one = f.call(str(name, result.dtype == DType::f32 ? "f" : ""), scalars);
    result.text = result.lanes == 0
                      ? one.text
                      : f.assign("insertelement ", typed(result), ", ", typed(one), ", i32 ", k);
  }
  return result;
}

Register uniform(Function& f, const Register& seed, const Register& counter, const Register& word) {
  // Each 32-bit word is kept in the lower half of 64 bits, which is what the multipliers want.
  auto low = [&](const Register& x) { return f.binary("and", x, constant_like(x, 0xffffffff)); };
  auto high = [&](const Register& x) { return f.binary("lshr", x, constant_like(x, 32)); };
  Register a = counter;
  Register b = high(counter);
  Register c = constant_like(a, 0);
  Register d = constant_like(a, 0);
  for (int round = 0; round < 10; ++round) {
    auto keyed = [&](const Register& x, const Register& y, const Register& key, double step) {
      Register round_key = f.binary("add", key, constant_like(key, step * round));
      return f.binary("xor", f.binary("xor", x, y), f.splat(round_key, x.lanes));
    };
    Register first = f.binary("mul", low(a), constant_like(a, 0xD2511F53));
    Register second = f.binary("mul", low(c), constant_like(c, 0xCD9E8D57));
    a = keyed(high(second), b, seed, 0x9E3779B9);
    c = keyed(high(first), d, high(seed), 0xBB67AE85);
    b = second;
    d = first;
  }
  auto is = [&](double k) { return f.compare("icmp eq", word, constant_like(word, k)); };
  Register bits =
      f.cast("trunc", f.select(is(0), a, f.select(is(1), b, f.select(is(2), c, d))), DType::i32);
  bits = f.binary("or", f.binary("lshr", bits, constant_like(bits, 9)),
                  constant_like(bits, 0x3f800000));
  Register above_one = f.cast("bitcast", bits, DType::f32);
  return f.binary("fsub", above_one, constant_like(above_one, 1));
}

} // namespace hotpass::cpu
