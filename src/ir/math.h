#pragma once

#include <variant>

#include "ir/type.h"

namespace hotpass {

// Operations on single elements, shared by the graph and the kernel IR: name, arity, rough cost.
//
// `div` and `rem` truncate, as in C. `min` and `max` pass NaN on. `recip` may be one unit off in
// the last place. `second` gives its second operand: it is how a scatter says "overwrite".
// Arithmetic on f16 and bf16 is not legal IR: a decomposition converts to f32 and back, so that
// every rounding is visible.
// clang-format off
#define HOTPASS_MATH(X)                                                                            \
  X(convert, 1, 1) X(bitcast, 1, 0) X(where, 3, 1) X(second, 2, 0)                                 \
  X(eq, 2, 1) X(ne, 2, 1) X(lt, 2, 1) X(le, 2, 1)                                                  \
  X(add, 2, 1) X(sub, 2, 1) X(mul, 2, 1) X(div, 2, 4) X(rem, 2, 8) X(fma, 3, 1)                    \
  X(neg, 1, 1) X(abs, 1, 1) X(min, 2, 1) X(max, 2, 1) X(recip, 1, 2)                               \
  X(bit_and, 2, 1) X(bit_or, 2, 1) X(bit_xor, 2, 1) X(shift_left, 2, 1) X(shift_right, 2, 1)       \
  /* From here on, each is the function of that name in the C and CUDA libraries. */               \
  X(floor, 1, 1) X(ceil, 1, 1) X(trunc, 1, 1) X(rint, 1, 1) X(copysign, 2, 1)                      \
  X(sqrt, 1, 4) X(rsqrt, 1, 2) X(exp, 1, 8) X(exp2, 1, 8) X(expm1, 1, 16)                          \
  X(log, 1, 16) X(log2, 1, 16) X(log10, 1, 16) X(log1p, 1, 16) X(pow, 2, 32)                       \
  X(sin, 1, 24) X(cos, 1, 24) X(tan, 1, 32) X(asin, 1, 24) X(acos, 1, 24) X(atan, 1, 24)           \
  X(atan2, 2, 32) X(sinh, 1, 24) X(cosh, 1, 24) X(tanh, 1, 16) X(asinh, 1, 32) X(acosh, 1, 32)     \
  X(atanh, 1, 32) X(erf, 1, 16) X(erfc, 1, 32) X(lgamma, 1, 64) X(hypot, 2, 16) X(nextafter, 2, 8)
// clang-format on

enum class Math : uint8_t {
#define HOTPASS_NAME(name, arity, cost) name,
  HOTPASS_MATH(HOTPASS_NAME)
#undef HOTPASS_NAME
};

struct MathInfo {
  std::string_view name;
  size_t arity;
  int cost;
};
const MathInfo& info(Math math);
inline std::string to_string(Math math) { return std::string(info(math).name); }
std::optional<Math> math_named(std::string_view name);

constexpr bool is_comparison(Math math) { return math >= Math::eq && math <= Math::le; }
constexpr bool is_library_function(Math math) { return math >= Math::floor; }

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
