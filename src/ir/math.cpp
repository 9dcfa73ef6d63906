#include "ir/math.h"

#include <cmath>

namespace hotpass {
namespace {

constexpr MathInfo kMath[] = {
    {Math::convert, "convert", 1, 1},
    {Math::bitcast, "bitcast", 1, 0},
    {Math::where, "where", 3, 1},
    {Math::second, "second", 2, 0},
    {Math::eq, "eq", 2, 1, MathInfo::comparison},
    {Math::ne, "ne", 2, 1, MathInfo::comparison},
    {Math::lt, "lt", 2, 1, MathInfo::comparison},
    {Math::le, "le", 2, 1, MathInfo::comparison},
    {Math::add, "add", 2, 1},
    {Math::sub, "sub", 2, 1},
    {Math::mul, "mul", 2, 1},
    {Math::div, "div", 2, 4},
    {Math::rem, "rem", 2, 8},
    {Math::fma, "fma", 3, 1},
    {Math::neg, "neg", 1, 1},
    {Math::abs, "abs", 1, 1},
    {Math::min, "min", 2, 1},
    {Math::max, "max", 2, 1},
    {Math::recip, "recip", 1, 2},
    {Math::flushed_exp2, "flushed_exp2", 1, 4},
    {Math::rough_tanh, "rough_tanh", 1, 8},
    {Math::bit_and, "bit_and", 2, 1},
    {Math::bit_or, "bit_or", 2, 1},
    {Math::bit_xor, "bit_xor", 2, 1},
    {Math::shift_left, "shift_left", 2, 1},
    {Math::shift_right, "shift_right", 2, 1},
    {Math::floor, "floor", 1, 1, MathInfo::library},
    {Math::ceil, "ceil", 1, 1, MathInfo::library},
    {Math::trunc, "trunc", 1, 1, MathInfo::library},
    {Math::rint, "rint", 1, 1, MathInfo::library},
    {Math::copysign, "copysign", 2, 1, MathInfo::library},
    {Math::sqrt, "sqrt", 1, 4, MathInfo::library},
    {Math::rsqrt, "rsqrt", 1, 2, MathInfo::library},
    {Math::exp, "exp", 1, 8, MathInfo::library},
    {Math::exp2, "exp2", 1, 8, MathInfo::library},
    {Math::expm1, "expm1", 1, 16, MathInfo::library},
    {Math::log, "log", 1, 16, MathInfo::library},
    {Math::log2, "log2", 1, 16, MathInfo::library},
    {Math::log10, "log10", 1, 16, MathInfo::library},
    {Math::log1p, "log1p", 1, 16, MathInfo::library},
    {Math::pow, "pow", 2, 32, MathInfo::library},
    {Math::sin, "sin", 1, 24, MathInfo::library},
    {Math::cos, "cos", 1, 24, MathInfo::library},
    {Math::tan, "tan", 1, 32, MathInfo::library},
    {Math::asin, "asin", 1, 24, MathInfo::library},
    {Math::acos, "acos", 1, 24, MathInfo::library},
    {Math::atan, "atan", 1, 24, MathInfo::library},
    {Math::atan2, "atan2", 2, 32, MathInfo::library},
    {Math::sinh, "sinh", 1, 24, MathInfo::library},
    {Math::cosh, "cosh", 1, 24, MathInfo::library},
    {Math::tanh, "tanh", 1, 16, MathInfo::library},
    {Math::asinh, "asinh", 1, 32, MathInfo::library},
    {Math::acosh, "acosh", 1, 32, MathInfo::library},
    {Math::atanh, "atanh", 1, 32, MathInfo::library},
    {Math::erf, "erf", 1, 16, MathInfo::library},
    {Math::erfc, "erfc", 1, 32, MathInfo::library},
    {Math::lgamma, "lgamma", 1, 64, MathInfo::library},
    {Math::hypot, "hypot", 2, 16, MathInfo::library},
    {Math::nextafter, "nextafter", 2, 8, MathInfo::library},
};
static_assert(std::ranges::all_of(kMath, [](const MathInfo& row) {
  return row.math == static_cast<Math>(&row - kMath);
}));

/// Rounds to a format with `bits` of precision and exponents from `least` to `most`.
double round_to(double value, int bits, int least, int most) {
  if (!std::isfinite(value) || value == 0) return value;
  int unit = std::max(std::ilogb(value), least) - bits + 1;
  double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -unit)), unit);
  return std::abs(rounded) >= std::ldexp(2.0, most) ? std::copysign(INFINITY, value) : rounded;
}

template <class T> std::optional<Scalar> fold_pair(Math math, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  auto x = static_cast<Wrapping>(a);
  auto y = static_cast<Wrapping>(b);
  switch (math) {
  case Math::eq: return int64_t{a == b};
  case Math::ne: return int64_t{a != b};
  case Math::lt: return int64_t{a < b};
  case Math::le: return int64_t{a <= b};
  case Math::add: return static_cast<T>(x + y);
  case Math::sub: return static_cast<T>(x - y);
  case Math::mul: return static_cast<T>(x * y);
  default: break;
  }
  if constexpr (std::is_integral_v<T>) {
    if (math == Math::bit_and) return a & b;
    if (math == Math::bit_or) return a | b;
    if (math == Math::bit_xor) return a ^ b;
  } else if (math == Math::div) {
    return a / b;
  }
  return std::nullopt;
}

} // namespace

const MathInfo& info(Math math) { return kMath[static_cast<int>(math)]; }

std::optional<Math> math_named(std::string_view name) {
  for (size_t k = 0; k < std::size(kMath); ++k) {
    if (kMath[k].name == name) return static_cast<Math>(k);
  }
  return std::nullopt;
}

Scalar convert(Scalar value, DType dtype) {
  double real = std::visit([](auto x) { return static_cast<double>(x); }, value);
  if (dtype == DType::boolean) return int64_t{real != 0};
  if (dtype == DType::f64) return real;
  if (is_float(dtype)) {
    // Torch reaches the narrow formats by way of f32.
    double single = std::visit([](auto x) { return static_cast<float>(x); }, value);
    if (dtype == DType::f32) return single;
    if (dtype == DType::f8e5m2) return round_to(single, 3, -14, 15);
    if (double most = largest_float8(dtype); dtype == DType::f8e4m3) // It has no infinity.
      return round_to(std::clamp(single, -most, most), 4, -6, 8);
    return dtype == DType::f16 ? round_to(single, 11, -14, 15) : round_to(single, 8, -126, 127);
  }
  int64_t whole = limits(DType::i64).low;
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    whole = *integer;
  } else if (std::abs(real) < 0x1p63) {
    whole = static_cast<int64_t>(real);
  }
  if (dtype == DType::u8) return whole & 255;
  int spare = 64 - 8 * size_of(dtype);
  return static_cast<int64_t>(static_cast<uint64_t>(whole) << spare) >> spare;
}

Scalar identity(Math math, DType dtype) {
  if (math != Math::min && math != Math::max) return convert(int64_t{math == Math::mul}, dtype);
  if (is_float(dtype)) return double{math == Math::min ? INFINITY : -INFINITY};
  return math == Math::min ? limits(dtype).high : limits(dtype).low;
}

std::optional<Scalar> fold(Math math, DType result, std::span<const Scalar> operands) {
  std::optional<Scalar> value;
  if (math == Math::convert) {
    value = operands[0];
  } else if (operands.size() == 2) {
    value =
        std::visit([&](auto a) { return fold_pair(math, a, std::get<decltype(a)>(operands[1])); },
                   operands[0]);
  }
  return value ? std::optional(convert(*value, result)) : std::nullopt;
}

bool equals(Scalar value, double number) {
  return std::visit([&](auto x) { return static_cast<double>(x) == number; }, value);
}

std::string to_string(Scalar value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return str(*integer);
  double real = std::get<double>(value);
  if (std::isnan(real)) return "nan";
  std::string text = str(real);
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

} // namespace hotpass
