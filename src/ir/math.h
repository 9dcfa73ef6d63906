#pragma once

#include <variant>

#include "ir/type.h"

namespace hotpass {

/// Operations on single elements, shared by the graph and the kernel IR. math.cpp has a row for
/// each.
///
/// `div` and `rem` truncate, as in C. `min` and `max` pass NaN on. `recip` may be one unit off in
/// the last place. `flushed_exp2` is only for float32 on a GPU, where it is one instruction since
/// it gives 0 for a subnormal result. So is `rough_tanh`, which is good to 15 bits. `second` gives
/// its second operand: it is how a scatter says "overwrite". Arithmetic on narrow floats is not
/// legal IR: a decomposition converts to f32 and back, so that every rounding is visible.
// clang-format off
enum class Math : uint8_t {
  convert, bitcast, where, second, eq, ne, lt, le,
  add, sub, mul, div, rem, fma, neg, abs, min, max, recip, flushed_exp2, rough_tanh,
  bit_and, bit_or, bit_xor, shift_left, shift_right,
  floor, ceil, trunc, rint, copysign, sqrt, rsqrt, exp, exp2, expm1, log, log2, log10, log1p, pow,
  sin, cos, tan, asin, acos, atan, atan2, sinh, cosh, tanh, asinh, acosh, atanh,
  erf, erfc, lgamma, hypot, nextafter,
};
// clang-format on

struct MathInfo {
  enum Kind : uint8_t {
    basic,
    comparison,
    library, ///< The function of that name in the C and CUDA libraries. It takes floats.
  };

  Math math;
  std::string_view name;
  size_t arity;
  int cost; ///< Roughly, in additions.
  Kind kind = basic;
};

const MathInfo& info(Math math);
inline std::string to_string(Math math) { return std::string(info(math).name); }
std::optional<Math> math_named(std::string_view name);

inline bool is_comparison(Math math) { return info(math).kind == MathInfo::comparison; }
inline bool is_library_function(Math math) { return info(math).kind == MathInfo::library; }

/// One element: a double for the float dtypes, else an integer.
struct Scalar : std::variant<int64_t, double> {
  using variant::variant;
};

/// `value` as an element of `dtype`: rounded, truncated or wrapped as a conversion would.
Scalar convert(Scalar value, DType dtype);
/// What a reduction by `math` starts from.
Scalar identity(Math math, DType dtype);
/// The result on constants, for the operations that every machine rounds alike.
std::optional<Scalar> fold(Math math, DType result, std::span<const Scalar> operands);
bool equals(Scalar value, double number);
std::string to_string(Scalar value);

} // namespace hotpass
