// Rules for floor division and remainder. Reshapes split a flat position into digits and join them
// again; these rules undo that, so that a contiguous access reads as `row * width + column`.
//
// Every rule assumes a positive divisor. A divisor that may be zero is a size, and when it is zero
// the tensor has no element to index.

#include <numeric>

#include "symbolic/internal.h"

namespace hotpass {
namespace {

/// `x / y`, if the result is a term.
std::optional<Term> divide_term(const Term& x, const Term& y) {
  if (x.coefficient % y.coefficient != 0) return std::nullopt;
  Term quotient{x.coefficient / y.coefficient, x.factors};
  for (const Atom* factor : y.factors) {
    auto found = std::find(quotient.factors.begin(), quotient.factors.end(), factor);
    if (found == quotient.factors.end()) return std::nullopt;
    quotient.factors.erase(found);
  }
  return quotient;
}

Term common_factor(const Term& x, const Term& y) {
  Term common{std::gcd(x.coefficient, y.coefficient), {}};
  std::vector<const Atom*> left = y.factors;
  for (const Atom* factor : x.factors) {
    if (auto found = std::find(left.begin(), left.end(), factor); found != left.end()) {
      common.factors.push_back(factor);
      left.erase(found);
    }
  }
  return common;
}

/// `a - b`, with no rule applied.
Expr without(Expr a, Expr b) {
  std::vector<Term> terms = a.terms();
  for (const Term& term : b.terms()) terms.push_back({-term.coefficient, term.factors});
  return polynomial(std::move(terms));
}

bool contains_terms(Expr sum, Expr part) {
  return std::all_of(part.terms().begin(), part.terms().end(), [&](const Term& term) {
    return std::find(sum.terms().begin(), sum.terms().end(), term) != sum.terms().end();
  });
}

/// `a` as `divisor * high + low`, with every evident multiple of the divisor moved into `high`.
Digits take_multiples(Expr a, Expr divisor) {
  std::vector<Term> high;
  Expr low = a;
  // Polynomial long division. Subtracting a multiple of the divisor only changes terms from `k` on.
  for (size_t k = 0; k < low.terms().size();) {
    const Term& term = low.terms()[k];
    std::optional<Term> quotient = divide_term(term, divisor.terms()[0]);
    if (term.factors.empty() && divisor.constant()) {
      quotient = Term{floor_divide(term.coefficient, *divisor.constant()), {}};
    }
    Expr rest = quotient ? without(low, polynomial({*quotient}) * divisor) : low;
    if (rest == low || rest.terms().size() > low.terms().size()) {
      ++k;
    } else {
      high.push_back(*quotient);
      low = rest;
    }
  }
  return {polynomial(std::move(high)), low};
}

std::optional<Expr> divide_exactly(Expr a, Expr divisor) {
  auto [high, low] = take_multiples(a, divisor);
  return low == 0 ? std::optional(high) : std::nullopt;
}

/// A factor of the divisor at which the dividend splits into digits.
struct Radix {
  Expr factor, cofactor;
  Digits digits;
};

std::optional<Radix> find_radix(Expr a, Expr divisor) {
  Term content = divisor.terms()[0];
  for (const Term& term : divisor.terms()) content = common_factor(content, term);
  std::vector<Expr> candidates;
  for (const Term& term : a.terms()) {
    if (!term.factors.empty()) candidates.push_back(polynomial({common_factor(content, term)}));
  }
  if (auto rest = divide_exactly(divisor, polynomial({content}))) candidates.push_back(*rest);
  std::stable_sort(candidates.begin(), candidates.end(), [](Expr x, Expr y) {
    return x.terms()[0].coefficient > y.terms()[0].coefficient;
  });
  for (Expr factor : candidates) {
    if (factor == 1 || factor == divisor || factor.range().low < 0) continue;
    auto cofactor = divide_exactly(divisor, factor);
    auto digits = cofactor ? split_digits(a, factor) : std::nullopt;
    if (digits) return Radix{factor, *cofactor, *digits};
  }
  return std::nullopt;
}

bool is_over_positive(const Atom* atom, Atom::Kind kind) {
  return atom != nullptr && atom->kind == kind && atom->b.range().low >= 0;
}

/// Calls `visit(remainder, weight)` for each term `weight * (x % n)`, until it gives a result.
template <class Visit> std::optional<Expr> find_in_remainders(Expr sum, const Visit& visit) {
  for (const Term& term : sum.terms()) {
    for (const Atom* atom : term.factors) {
      if (!is_over_positive(atom, Atom::mod)) continue;
      if (auto result = visit(*atom, polynomial({*divide_term(term, {1, {atom}})}))) return result;
    }
  }
  return std::nullopt;
}

Expr quotient_of(Expr a, Expr b) {
  if (auto digits = split_digits(a, b)) return digits->high;
  auto [high, low] = take_multiples(a, b);
  // (g * x + y) / (g * n) = x / n, when 0 <= y < g.
  if (auto radix = find_radix(low, b)) return high + radix->digits.high / radix->cofactor;
  const Atom* atom = low.atom();
  // x / m / n = x / (m * n).
  if (is_over_positive(atom, Atom::floor_div)) return high + atom->a / (atom->b * b);
  // x % (m * n) / n = x / n % m.
  if (is_over_positive(atom, Atom::mod)) {
    if (auto m = divide_exactly(atom->b, b)) return high + atom->a / b % *m;
  }
  return high + operation(Atom::floor_div, low, b);
}

Expr remainder_of(Expr a, Expr b) {
  if (auto digits = split_digits(a, b)) return digits->low;
  Expr low = take_multiples(a, b).low;
  // (g * x + y) % (g * n) = g * (x % n) + y, when 0 <= y < g.
  if (auto radix = find_radix(low, b)) {
    return radix->factor * (radix->digits.high % radix->cofactor) + radix->digits.low;
  }
  // (k * (x % m) + y) % n = (k * x + y) % n, when n divides k * m.
  auto unwrapped = find_in_remainders(low, [&](const Atom& r, Expr k) -> std::optional<Expr> {
    if (!divide_exactly(k * r.b, b)) return std::nullopt;
    return (without(low, k * Expr(r)) + k * r.a) % b;
  });
  return unwrapped ? *unwrapped : operation(Atom::mod, low, b);
}

} // namespace

std::optional<Digits> split_digits(Expr a, Expr factor) {
  auto [high, low] = take_multiples(a, factor);
  if (proves_within(low, factor)) return Digits{high, low};
  if (proves_within(low + factor, factor)) return Digits{high - 1, low + factor};
  return std::nullopt;
}

Expr recombine(Expr sum) {
  if (sum.terms().size() < 2) return sum;
  auto joined = find_in_remainders(sum, [&](const Atom& r, Expr k) -> std::optional<Expr> {
    Expr rest = without(sum, k * Expr(r));
    Expr above = r.a / r.b;
    // k * (x % n) + k * n * (x / n) = k * x.
    if (Expr upper = k * r.b * above; !upper.constant() && contains_terms(rest, upper)) {
      return without(rest, upper) + k * r.a;
    }
    // k * (x % n) + k * n * (x / n % m) = k * (x % (n * m)).
    return find_in_remainders(rest, [&](const Atom& next, Expr) -> std::optional<Expr> {
      Expr upper = k * r.b * Expr(next);
      if (!contains_terms(rest, upper) || above % next.b != Expr(next)) return std::nullopt;
      return without(rest, upper) + k * (r.a % (r.b * next.b));
    });
  });
  return joined ? *joined : sum;
}

Expr operator/(Expr a, Expr b) {
  if (b == 1) return a;
  if (a == 0 || b == 0) return 0;
  if (b.range().high < 0) return -a / -b;
  if (b.range().low < 0) return operation(Atom::floor_div, a, b);
  static auto& memo = *new Memo<Expr>;
  return memo(a, b, [&] { return quotient_of(a, b); });
}

Expr operator%(Expr a, Expr b) {
  if (a == 0 || b == 0 || b == 1) return 0;
  if (b.range().high < 0) return -(-a % -b);
  if (b.range().low < 0) return operation(Atom::mod, a, b);
  static auto& memo = *new Memo<Expr>;
  return memo(a, b, [&] { return remainder_of(a, b); });
}

} // namespace hotpass
