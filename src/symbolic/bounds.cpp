// Proofs of inequalities, and the operations that are simplified by them.

#include <map>

#include "symbolic/internal.h"

namespace hotpass {
namespace {

enum Side : uint8_t { lower, upper };

std::optional<Expr> bound(Expr e, Side side);

std::optional<Expr> bound(const Atom& atom, Side side) {
  if (!atom.has_variables) return Expr(atom);
  switch (atom.kind) {
  case Atom::variable: return side == lower ? Expr(0) : atom.a - 1;
  case Atom::nonneg: return side == lower ? 0 : 1;
  case Atom::mod:
    if (atom.b.range().low < 0) return std::nullopt;
    return side == lower ? std::optional<Expr>(0) : bound(atom.b - 1, upper);
  case Atom::floor_div: {
    auto dividend = bound(atom.a, side);
    if (!dividend || atom.b.has_variables() || atom.b.range().low < 0) return std::nullopt;
    return *dividend / atom.b;
  }
  default: {
    auto a = bound(atom.a, side);
    auto b = bound(atom.b, side);
    if (!a || !b) return std::nullopt;
    return atom.kind == Atom::min ? min(*a, *b) : max(*a, *b);
  }
  }
}

/// A bound on `e` that is free of variables.
std::optional<Expr> bound(Expr e, Side side) {
  if (!e.has_variables()) return e;
  Expr total = 0;
  for (const Term& term : e.terms()) {
    Side wanted = (term.coefficient > 0) == (side == upper) ? upper : lower;
    auto varying = std::count_if(term.factors.begin(), term.factors.end(),
                                 [](const Atom* atom) { return atom->has_variables; });
    Expr value = term.coefficient;
    for (const Atom* atom : term.factors) {
      // The product must grow with each factor that is replaced.
      if (atom->range.low < 0 && varying > (atom->has_variables ? 1 : 0)) return std::nullopt;
      auto limit = bound(*atom, wanted);
      if (!limit) return std::nullopt;
      value = value * *limit;
    }
    total = total + value;
  }
  return total;
}

/// Writes each atom as its least value plus something non-negative, and looks at the signs.
bool has_nonneg_coefficients(Expr e) {
  constexpr size_t kMostFactors = 6;
  std::map<std::vector<const Atom*>, __int128> expanded;
  for (const Term& term : e.terms()) {
    size_t count = term.factors.size();
    if (count > kMostFactors) return false;
    for (unsigned kept = 0; kept < 1U << count; ++kept) {
      int64_t coefficient = term.coefficient;
      std::vector<const Atom*> factors;
      for (size_t k = 0; k < count; ++k) {
        if ((kept >> k & 1) != 0) {
          factors.push_back(term.factors[k]);
        } else {
          coefficient = saturating_multiply(coefficient, term.factors[k]->range.low);
        }
      }
      if (coefficient == kUnbounded || coefficient == -kUnbounded) return false;
      expanded[factors] += coefficient;
    }
  }
  return std::all_of(expanded.begin(), expanded.end(), [](auto& term) { return term.second >= 0; });
}

bool prove(Expr e, int effort);

/// Tries the definition of the atom in a term `k * atom`.
bool prove_by_cases(Expr e, int64_t k, const Atom& atom, int effort) {
  Expr rest = e - k * Expr(atom);
  if (atom.kind == Atom::min || atom.kind == Atom::max) {
    bool needs_both = (atom.kind == Atom::min) == (k > 0);
    bool first = prove(rest + k * atom.a, effort);
    return first == needs_both ? prove(rest + k * atom.b, effort) : first;
  }
  if (atom.kind != Atom::floor_div || !atom.b.constant()) return false;
  // a - n < n * (a / n) <= a, and an integer above -1 is not negative.
  Expr n = atom.b;
  return prove(n * rest + k * (k < 0 ? atom.a : atom.a - n + 1) + n - 1, effort);
}

bool prove(Expr e, int effort) {
  if (e.range().low >= 0) return true;
  if (e.range().high < 0 || e.hint() < 0) return false;
  if (e.has_variables()) {
    auto least = bound(e, lower);
    if (least && prove(*least, effort)) return true;
  } else if (has_nonneg_coefficients(e)) {
    return true;
  }
  return effort > 0 && std::any_of(e.terms().begin(), e.terms().end(), [&](const Term& term) {
           return term.factors.size() == 1 && !term.factors[0]->is_leaf() &&
                  prove_by_cases(e, term.coefficient, *term.factors[0], effort - 1);
         });
}

Expr extreme(Atom::Kind kind, Expr a, Expr b) {
  if (proves_nonneg(b - a)) return kind == Atom::min ? a : b;
  if (proves_nonneg(a - b)) return kind == Atom::min ? b : a;
  return a.hash() < b.hash() ? operation(kind, a, b) : operation(kind, b, a);
}

} // namespace

bool proves_nonneg(Expr a) {
  if (a.range().low >= 0) return true;
  if (a.range().high < 0) return false;
  static auto& memo = *new Memo<bool>;
  return memo(a, 0, [&] {
    try {
      return prove(a, 2);
    } catch (const Overflow&) {
      return false;
    }
  });
}

Expr min(Expr a, Expr b) { return extreme(Atom::min, a, b); }
Expr max(Expr a, Expr b) { return extreme(Atom::max, a, b); }

Expr nonneg(Expr a) {
  if (proves_nonneg(a)) return 1;
  if (proves_nonneg(-a - 1)) return 0;
  // g * x + y >= 0 just when x >= 0, if 0 <= y < g. This frees a condition from the vector lane.
  for (const Term& term : a.terms()) {
    int64_t factor = std::abs(term.coefficient);
    if (factor == 1 || term.factors.empty()) continue;
    if (auto digits = split_digits(a, factor)) return nonneg(digits->high);
  }
  return operation(Atom::nonneg, a);
}

Expr magnitude(Expr a) {
  static auto& memo = *new Memo<Expr>;
  return memo(a, 0, [&] {
    // Each operation is no larger than its own bound, which in turn is no larger than this sum.
    auto size_of = [](Expr e) {
      auto most = bound(e, upper);
      auto least = bound(e, lower);
      return most && least ? max(*most, -*least) : Expr(int64_t{1} << 40);
    };
    auto sum_of_terms = [&](Expr e) {
      Expr total = 0;
      for (const Term& term : e.terms()) total = total + size_of(polynomial({term}));
      return total;
    };
    Expr result = sum_of_terms(a);
    for_each_atom(a, [&](const Atom& atom) {
      if (!atom.is_leaf()) result = max(result, max(sum_of_terms(atom.a), sum_of_terms(atom.b)));
    });
    return result;
  });
}

} // namespace hotpass
