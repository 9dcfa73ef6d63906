// Arithmetic, comparisons and logic.

#include <cfloat>
#include <numbers>

#include "ops/table.h"

namespace hotpass {
namespace {

/// Eager raises on an integer divisor of zero on a CPU, and carries on with garbage on a GPU.
Tensor divisor(Tensor b) {
  return is_float(b.dtype()) || b.device().is_cuda() ? b : b.require(ne(b, 0), "ZeroDivisionError");
}

/// Whether the remainder of a truncating division has the wrong sign for one that rounds down.
Tensor rounded_up(Tensor remainder, Tensor b) {
  return ne(remainder, 0) & ((remainder < 0) ^ (b < 0));
}

Tensor floor_division(Tensor a, Tensor b) {
  Tensor remainder = apply(Math::rem, {a, b});
  Tensor correction = rounded_up(remainder, b).to(a.dtype());
  if (!is_float(a.dtype())) return a / b - correction;
  // floor(a / b) would be one too high when the quotient rounds up to a whole number.
  Tensor quotient = (a - remainder) / b - correction;
  Tensor whole = apply(Math::floor, {quotient});
  whole = where(quotient - whole > 0.5, whole + 1, whole);
  return where(eq(b, 0), a / b, where(eq(quotient, 0), apply(Math::copysign, {0, a / b}), whole));
}

/// On a GPU, eager multiplies by the reciprocal of a number from the host.
Tensor real_division(const Call& c) {
  if (!c.device().is_cuda() || !c.is_from_host(1)) return c(0) / c(1);
  // It takes that in f64, which is only free for a constant.
  Tensor wide = c.as(1, DType::f64);
  return c(0) * (1 / (constant_of(wide.value()) ? wide : c(1))).to(c.compute());
}

Tensor division(const Call& c) {
  if (!c.has(2)) return real_division(c);
  if (c.text(2) == "floor") return floor_division(c(0), divisor(c(1)));
  if (!is_float(c.compute())) return c(0) / divisor(c(1));
  // Eager rounds a 16-bit quotient first, unless all is divided by one number.
  bool is_number = c.is_from_host(1) || (!c.device().is_cuda() && c.tensor(1).numel() == 1);
  return apply(Math::trunc, {real_division(c).to(is_number ? c.compute() : c.out().dtype)});
}

/// By squaring. A constant exponent folds away all but the products that it needs.
Tensor integer_power(Tensor base, Tensor exponent) {
  Tensor result = base.number(1.0);
  Tensor square = base;
  for (int bit = 0; bit < 63 && limits(base.dtype()).high >> bit != 0; ++bit) {
    result = result * where(ne(exponent & base.number(Expr(int64_t{1} << bit)), 0), square, 1);
    square = square * square;
  }
  return where((exponent < 0) & ne(abs(base), 1), 0, result);
}

Tensor power(const Call& c) {
  Tensor x = c(0);
  bool real = is_float(x.dtype());
  if (auto known = constant_of(c(1).value())) {
    double exponent = std::get<double>(convert(*known, DType::f64));
    if (exponent == 0) return x.number(1.0);
    if (exponent == 1) return x;
    if (exponent == 2) return x * x;
    if (exponent == 3) return x * x * x;
    if (real && exponent == 0.5) return sqrt(x);
    if (real && exponent == -0.5) return rsqrt(x);
    if (real && exponent == -1) return 1 / x;
    if (real && exponent == -2) return 1 / (x * x);
  }
  if (!real && c.node.value(1) == nullptr && c[1].get<bool>() == nullptr &&
      !proves_nonneg(c.size(1)))
    refuse("eager raises if the exponent is a negative number");
  return real ? apply(Math::pow, {x, c(1)}) : integer_power(x, c(1));
}

/// Complex multiplication. The last axis has the real and the imaginary part, and arguments 2 and
/// 3 say which factors are conjugated.
Tensor multiply_pairs(const Call& c) {
  auto parts = [&](size_t k) {
    Tensor x = c(k);
    Tensor imaginary = x.slice(x.rank() - 1, 1, 1);
    return std::pair(x.slice(x.rank() - 1, 0, 1), c.flag(k + 2) ? -imaginary : imaginary);
  };
  auto [p, q] = parts(0);
  auto [r, s] = parts(1);
  return concatenate({p * r - q * s, p * s + q * r}, c.out().rank() - 1);
}

double largest_finite(DType dtype) {
  if (is_half(dtype)) return dtype == DType::f16 ? 0x1.ffcp15 : 0x1.fep127;
  return dtype == DType::f32 ? FLT_MAX : DBL_MAX;
}

Tensor nan_to_number(const Call& c) {
  Tensor x = c(0);
  if (!is_float(x.dtype())) return x;
  auto given = [&](size_t k, double otherwise) { return c.has(k) ? c(k) : x.number(otherwise); };
  double largest = largest_finite(c.out().dtype);
  Tensor finite =
      where(eq(x, INFINITY), given(2, largest), where(eq(x, -INFINITY), given(3, -largest), x));
  return where(is_nan(x), given(1, 0), finite);
}

Decomposition comparison(Math math, bool swapped) {
  return [=](const Call& c) {
    DType dtype = c.common(0, 1);
    Tensor a = c.as(0, dtype);
    Tensor b = c.as(1, dtype);
    return swapped ? apply(math, {b, a}) : apply(math, {a, b});
  };
}

void add_functions(OperatorTable& t) {
  for (Math math :
       {Math::sqrt,  Math::rsqrt,  Math::exp,  Math::exp2,  Math::expm1, Math::log,   Math::log2,
        Math::log10, Math::log1p,  Math::sin,  Math::cos,   Math::tan,   Math::asin,  Math::acos,
        Math::atan,  Math::sinh,   Math::cosh, Math::asinh, Math::acosh, Math::atanh, Math::erf,
        Math::erfc,  Math::lgamma, Math::neg,  Math::abs}) {
    t.add(info(math).name, [=](const Call& c) { return apply(math, {c(0)}); });
  }
  for (Math math : {Math::atan2, Math::hypot, Math::copysign}) {
    t.add(info(math).name, [=](const Call& c) { return apply(math, {c(0), c(1)}); });
  }
  for (auto [name, math] : {std::pair{"floor", Math::floor},
                            {"ceil", Math::ceil},
                            {"trunc", Math::trunc},
                            {"round.default", Math::rint}}) {
    t.add(name, [math = math](const Call& c) {
      return is_float(c.compute()) ? apply(math, {c(0)}) : c(0);
    });
  }
  t.add("nextafter", [](const Call& c) {
    if (is_half(c.out().dtype)) refuse("its steps are those of the 16-bit format");
    return apply(Math::nextafter, {c(0), c(1)});
  });
  t.add("reciprocal", [](const Call& c) { return 1 / c(0); });
  t.add("frac", [](const Call& c) { return c(0) - apply(Math::trunc, {c(0)}); });
  t.add("sign sgn",
        [](const Call& c) { return (c(0) > 0).to(c.compute()) - (c(0) < 0).to(c.compute()); });
  t.add("deg2rad", [](const Call& c) { return c(0) * (std::numbers::pi / 180); });
  t.add("rad2deg", [](const Call& c) { return c(0) * (180 / std::numbers::pi); });
  t.add("round.decimals", [](const Call& c) {
    if (!is_float(c.compute())) refuse("it rounds an integer");
    double scale = std::pow(10, std::abs(c.number(1)));
    return c.number(1) < 0 ? apply(Math::rint, {c(0) / scale}) * scale
                           : apply(Math::rint, {c(0) * scale}) / scale;
  });
  t.add("sinc", [](const Call& c) {
    Tensor x = c(0) * std::numbers::pi;
    return where(eq(x, 0), 1, apply(Math::sin, {x}) / x);
  });
}

void add_logarithms(OperatorTable& t) {
  for (auto [name, math] : {std::pair{"xlogy", Math::log}, {"special_xlog1py", Math::log1p}}) {
    t.add(name, [math = math](const Call& c) {
      return where(eq(c(0), 0) & logical_not(is_nan(c(1))), 0, c(0) * apply(math, {c(1)}));
    });
  }
  for (auto [name, unit] : {std::pair{"logaddexp", 1.0}, {"logaddexp2", std::numbers::ln2}}) {
    t.add(name, [unit = unit](const Call& c) {
      Tensor same_infinity = eq(c(0), c(1)) & eq(abs(c(0)), INFINITY);
      Tensor excess = log1p(exp(-abs(c(0) - c(1)) * unit)) / unit;
      return where(same_infinity, c(0), maximum(c(0), c(1)) + excess);
    });
  }
  t.add("special_entr", [](const Call& c) {
    return where(c(0) < 0, -INFINITY, where(eq(c(0), 0), 0, -c(0) * log(c(0))));
  });
  t.add("logit", [](const Call& c) {
    Tensor x = c(0);
    if (c.has(1) && c.number(1) >= 0) x = where(x < c(1), c(1), minimum(x, 1 - c(1)));
    return log(x / (1 - x));
  });
  t.add("logit_backward", [](const Call& c) {
    bool clamps = c.has(2) && c.number(2) >= 0;
    Tensor margin = clamps ? c(2) : c(1).number(0.0);
    return where((c(1) < margin) | (c(1) > 1 - margin), clamps ? 0 : NAN,
                 c(0) / (c(1) * (1 - c(1))));
  });
}

void add_arithmetic(OperatorTable& t) {
  t.add("add", [](const Call& c) { return c(0) + c(1) * c(2); });
  t.add("sub", [](const Call& c) { return c(0) - c(1) * c(2); });
  t.add("rsub", [](const Call& c) { return c(1) - c(0) * c(2); });
  t.add("mul", [](const Call& c) { return c(0) * c(1); });
  t.add("div", division);
  t.add("floor_divide", [](const Call& c) { return floor_division(c(0), divisor(c(1))); });
  // For these two, eager rounds a number from the host to the result's dtype.
  auto rounded = [](const Call& c, size_t k) { return c.as(k, c.out().dtype).to(c.compute()); };
  t.add("fmod",
        [=](const Call& c) { return apply(Math::rem, {rounded(c, 0), divisor(rounded(c, 1))}); });
  t.add("remainder", [=](const Call& c) {
    Tensor b = rounded(c, 1);
    Tensor remainder = apply(Math::rem, {rounded(c, 0), divisor(b)});
    return where(rounded_up(remainder, b), remainder + b, remainder);
  });
  t.add("pow", power);
  t.add("prims.fma", [](const Call& c) {
    return is_float(c.compute()) ? apply(Math::fma, {c(0), c(1), c(2)}) : c(0) * c(1) + c(2);
  });
  t.add("hotpass.multiply_pairs", multiply_pairs);
  t.add("addcmul", [](const Call& c) { return c(0) + c(3) * c(1) * c(2); });
  t.add("addcdiv", [](const Call& c) { return c(0) + c(3) * c(1) / c(2); });
  t.add("lerp", [](const Call& c) {
    Tensor gap = c(1) - c(0); // Exact at both ends.
    return where(abs(c(2)) < 0.5, c(0) + c(2) * gap, c(1) - gap * (1 - c(2)));
  });
  t.add("maximum clamp_min", [](const Call& c) { return maximum(c(0), c(1)); });
  t.add("minimum clamp_max", [](const Call& c) { return minimum(c(0), c(1)); });
  t.add("fmax", [](const Call& c) { return where(is_nan(c(1)) | (c(0) > c(1)), c(0), c(1)); });
  t.add("fmin", [](const Call& c) { return where(is_nan(c(1)) | (c(0) < c(1)), c(0), c(1)); });
  t.add("heaviside",
        [](const Call& c) { return where(eq(c(0), 0), c(1), (c(0) > 0).to(c.compute())); });
  t.add("nan_to_num", nan_to_number);
  t.add("clamp hardtanh", [](const Call& c) {
    Tensor x = c.has(1) ? maximum(c(0), c(1)) : c(0);
    return c.has(2) ? minimum(x, c(2)) : x;
  });
}

void add_logic(OperatorTable& t) {
  t.add("eq", comparison(Math::eq, false));
  t.add("ne", comparison(Math::ne, false));
  t.add("lt", comparison(Math::lt, false));
  t.add("le", comparison(Math::le, false));
  t.add("gt", comparison(Math::lt, true));
  t.add("ge", comparison(Math::le, true));
  t.add("isnan", [](const Call& c) { return is_nan(c.tensor(0)); });
  auto real = [](const Call& c) { return c.as(0, promote(c.tensor(0).dtype(), DType::f32)); };
  t.add("isinf", [=](const Call& c) { return eq(abs(real(c)), INFINITY); });
  t.add("isposinf", [=](const Call& c) { return eq(real(c), INFINITY); });
  t.add("isneginf", [=](const Call& c) { return eq(real(c), -INFINITY); });
  t.add("signbit", [=](const Call& c) { return apply(Math::copysign, {1, real(c)}) < 0; });

  for (auto [name, math] :
       {std::pair{"and", Math::bit_and}, {"or", Math::bit_or}, {"xor", Math::bit_xor}}) {
    t.add(str("bitwise_", name, " logical_", name), [math = math](const Call& c) {
      return apply(math, {c.as(0, c.out().dtype), c.as(1, c.out().dtype)});
    });
  }
  t.add("logical_not", [](const Call& c) { return logical_not(c.tensor(0)); });
  t.add("bitwise_not", [](const Call& c) { return c.tensor(0) ^ -1; });

  // A shift by more than the width, or by less than nothing, shifts every bit out.
  auto too_far = [](Tensor by) { return (by < 0) | (by >= 8 * size_of(by.dtype())); };
  t.add("bitwise_left_shift __lshift__", [=](const Call& c) {
    if (is_float(c.compute())) refuse("it shifts a float");
    return where(too_far(c(1)), 0, apply(Math::shift_left, {c(0), where(too_far(c(1)), 0, c(1))}));
  });
  t.add("bitwise_right_shift __rshift__", [=](const Call& c) {
    if (is_float(c.compute())) refuse("it shifts a float");
    Tensor shifted = apply(Math::shift_right, {c(0), where(too_far(c(1)), 0, c(1))});
    return where(too_far(c(1)), -(c(0) < 0).to(c.compute()), shifted);
  });

  t.add("_functional_assert_async.msg", [](const Call& c) {
    if (c.out().rank() != 0 || c.node.value(0)->type.rank() != 0) refuse("it is not on one number");
    return c.as(2, c.out().dtype).require(c.as(0, DType::boolean), c.text(1));
  });
  t.add("where.self", [](const Call& c) {
    return where(c.tensor(0), c.as(1, c.out().dtype), c.as(2, c.out().dtype));
  });
  t.add("masked_fill",
        [](const Call& c) { return where(c.tensor(1), c.as(2, c.out().dtype), c.tensor(0)); });
}

} // namespace

void add_pointwise(OperatorTable& table) {
  add_functions(table);
  add_logarithms(table);
  add_arithmetic(table);
  add_logic(table);
}

} // namespace hotpass
