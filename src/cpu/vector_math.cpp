// Elementary functions of f32 vectors, without branches or tables. The polynomials are Taylor
// series, or least-squares fits at Chebyshev nodes, as each says.

#include <cmath>
#include <numbers>

#include "cpu/arithmetic.h"

namespace hotpass::cpu {
namespace {

/// A float register with operators. C++ leaves open which operand is evaluated first, which only
/// changes the order of independent instructions.
struct Real {
  Function& f;
  Register r;

  Real operator()(double number) const { return {f, constant_like(r, number)}; }
  Real with(const Register& other) const { return {f, other}; }
  Real apply(std::string_view intrinsic) const { return with(f.intrinsic(intrinsic, {r})); }
  Register is(std::string_view relation, double number) const {
    return f.compare(str("fcmp ", relation), r, constant_like(r, number));
  }
};

Real operator+(const Real& a, const Real& b) { return a.with(a.f.binary("fadd", a.r, b.r)); }
Real operator-(const Real& a, const Real& b) { return a.with(a.f.binary("fsub", a.r, b.r)); }
Real operator*(const Real& a, const Real& b) { return a.with(a.f.binary("fmul", a.r, b.r)); }
Real operator/(const Real& a, const Real& b) { return a.with(a.f.binary("fdiv", a.r, b.r)); }
Real fma(const Real& a, const Real& b, const Real& c) {
  return a.with(a.f.intrinsic("fmuladd", {a.r, b.r, c.r}));
}
Real select(const Register& condition, const Real& a, const Real& b) {
  return a.with(a.f.select(condition, a.r, b.r));
}
Real with_sign_of(const Real& size, const Real& x) {
  return x.with(x.f.intrinsic("copysign", {size.r, x.r}));
}
Real at_most(const Real& x, double limit) { return select(x.is("ogt", limit), x(limit), x); }

/// The coefficients start with the highest power.
Real polynomial(const Real& x, std::initializer_list<double> coefficients) {
  Register sum = x(*coefficients.begin()).r;
  for (double coefficient : std::span(coefficients).subspan(1))
    sum = fma(x.with(sum), x, x(coefficient)).r;
  return x.with(sum);
}

Register shifted(Function& f, std::string_view instruction, const Register& x, int by) {
  return f.binary(instruction, x, constant_like(x, by));
}

Real power_of_two(Function& f, const Register& n) {
  return {f, f.cast("bitcast", shifted(f, "shl", shifted(f, "add", n, 127), 23), DType::f32)};
}

/// exp(x) as 2^n * (1 + fraction).
struct Exponential {
  Register n;
  Real fraction;
};

Exponential exponential(const Real& x) {
  constexpr double kRounder = 0x1.8p23; // Adding it leaves the nearest integer in the low bits.
  constexpr double kLn2High = 0.693359375;
  Real rounded = fma(x, x(std::numbers::log2e), x(kRounder));
  Real n = rounded - x(kRounder);
  Real r = fma(n, x(kLn2High - std::numbers::ln2), fma(n, x(-kLn2High), x));
  // Fitted to (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2.
  Real rest =
      polynomial(r, {0.000198992857, 0.00139336509, 0.00833329838, 0.0416664667, 0.166666672, 0.5});
  return {shifted(x.f, "sub", x.f.cast("bitcast", rounded.r, DType::i32), 0x4b400000),
          fma(r * r, rest, r)};
}

Real exp(const Real& x) {
  // What underflows is kept out of the arithmetic, where it would be slow.
  Register vanishes = x.is("olt", -104);
  auto [n, fraction] = exponential(select(vanishes, x(0), at_most(x, 89)));
  // In two factors, so that each is a normal number.
  Register half = shifted(x.f, "ashr", n, 1);
  return select(vanishes, x(0),
                (fraction + x(1)) * power_of_two(x.f, half) *
                    power_of_two(x.f, x.f.binary("sub", n, half)));
}

/// For |x| below 80.
Real modest_expm1(const Real& x) {
  auto [n, fraction] = exponential(x);
  Real scale = power_of_two(x.f, n);
  return fma(scale, fraction, scale - x(1));
}

Real expm1(const Real& x) {
  return select(x.apply("fabs").is("ogt", 20), exp(x) - x(1), with_sign_of(modest_expm1(x), x));
}

Real tanh(const Real& x) {
  Real e = modest_expm1(at_most(x.apply("fabs"), 10) * x(2));
  return with_sign_of(e / (e + x(2)), x);
}

Real log(const Real& x) {
  Function& f = x.f;
  constexpr int kRootHalf = 0x3f3504f3;
  Register is_tiny = x.is("olt", 0x1p-126);
  // x = 2^n * m, with m from sqrt(1/2) to sqrt(2).
  Register bits = shifted(
      f, "sub", f.cast("bitcast", select(is_tiny, x * x(0x1p24), x).r, DType::i32), kRootHalf);
  Real n = x.with(f.cast("sitofp", shifted(f, "ashr", bits, 23), DType::f32)) -
           select(is_tiny, x(24), x(0));
  Real m = x.with(f.cast("bitcast", shifted(f, "add", shifted(f, "and", bits, 0x7fffff), kRootHalf),
                         DType::f32));
  // The series of log(m) = 2 atanh(s).
  Real s = (m - x(1)) / (m + x(1));
  Real result = fma(n, x(std::numbers::ln2),
                    fma(s * s * s, polynomial(s * s, {2. / 9, 2. / 7, 2. / 5, 2. / 3}), s + s));
  return select(x.is("ult", 0), x(NAN),
                select(x.is("oeq", 0), x(-INFINITY), select(x.is("oeq", INFINITY), x, result)));
}

Real log1p(const Real& x) {
  // The second factor makes up for the rounding of 1 + x.
  Real u = x + x(1);
  return select(x.f.binary("or", u.is("oeq", 1), u.is("oeq", INFINITY)), x,
                log(u) * (x / (u - x(1))));
}

Real erf(const Real& x) {
  Real size = at_most(x.apply("fabs"), 4);
  // Fitted to erf(x) / x in x^2 up to 1, and to log(erfc(x)) from there to 4.
  Real near = size * polynomial(size * size, {7.88249745e-05, -0.000801885501, 0.00518931216,
                                              -0.0268543288, 0.112835974, -0.37612626, 1.12837911});
  Real far =
      modest_expm1(polynomial(size, {0.000167904422, -0.00277249399, 0.0211605094, -0.101737127,
                                     -0.639672041, -1.1261977, -0.000554553117}));
  return with_sign_of(select(size.is("olt", 1), near, far), x);
}

Real sine(const Real& x, bool cosine) {
  Function& f = x.f;
  // x = k * pi/2 + r. In f64 that is exact enough for any x that is not huge.
  Real wide = x.with(f.cast("fpext", x.r, DType::f64));
  Real rounded = fma(wide, wide(2 / std::numbers::pi), wide(0x1.8p52));
  Real k = rounded - wide(0x1.8p52);
  constexpr double kHalfPiHigh = 0x1.921fb544p0;
  constexpr double kHalfPiLow = 6.077100506506192e-11;
  Real r = x.with(
      f.cast("fptrunc", fma(k, wide(-kHalfPiLow), fma(k, wide(-kHalfPiHigh), wide)).r, DType::f32));
  Register quadrant =
      shifted(f, "add", f.cast("trunc", f.cast("bitcast", rounded.r, DType::i64), DType::i32),
              cosine ? 1 : 0);
  auto has_bit = [&](int bit) {
    return f.compare("icmp ne", shifted(f, "and", quadrant, bit), constant_like(quadrant, 0));
  };
  Real square = r * r;
  Real odd = r * polynomial(square, {1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1});
  Real even = polynomial(square, {-1. / 3628800, 1. / 40320, -1. / 720, 1. / 24, -0.5, 1});
  Real value = select(has_bit(1), even, odd);

  std::string result = f.allocate(type_name(DType::f32, x.r.lanes));
  f.write(result, select(has_bit(2), value * x(-1), value).r);
  f.when(f.any(x.apply("fabs").is("ogt", 1e6)),
         [&] { f.write(result, scalar_function(f, cosine ? "cos" : "sin", {x.r})); });
  return x.with(f.read(result, DType::f32, x.r.lanes));
}

} // namespace

std::optional<Register> vector_function(Function& f, Math math, const Register& x) {
  Real real{f, x};
  switch (math) {
  case Math::exp: return exp(real).r;
  case Math::expm1: return expm1(real).r;
  case Math::tanh: return tanh(real).r;
  case Math::log: return log(real).r;
  case Math::log1p: return log1p(real).r;
  case Math::erf: return erf(real).r;
  case Math::sin: return sine(real, false).r;
  case Math::cos: return sine(real, true).r;
  default: return std::nullopt;
  }
}

} // namespace hotpass::cpu
