#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "support/error.h"
#include "symbolic/interval.h"

namespace hotpass {

struct Atom;

/// A coefficient times a product of atoms.
struct Term {
  int64_t coefficient = 0;
  std::vector<const Atom*> factors;
  bool operator==(const Term&) const = default;
};

/// Thrown when a coefficient leaves 64 bits.
struct Overflow : Error {
  using Error::Error;
};

/// An integer expression over sizes and loop variables, kept as a polynomial over atoms.
///
/// Expressions are simplified as they are built and then interned, so `==` compares one pointer.
/// Each symbol and variable carries its own range. Simplification therefore needs no context, and
/// its results hold, and are remembered, for the whole process.
class Expr {
public:
  Expr() : Expr(0) {}
  Expr(int64_t value); // NOLINT(google-explicit-constructor): integers are expressions.
  explicit Expr(const Atom& atom);

  /// A size that is fixed during a step. `hint` is a typical value, for tuning only.
  static Expr symbol(const std::string& name, int64_t minimum, int64_t hint);
  /// A loop variable or coordinate in [0, extent).
  static Expr variable(int id, Expr extent);

  const std::vector<Term>& terms() const { return data_->terms; }
  Interval range() const { return data_->range; }
  uint64_t hash() const { return data_->hash; }
  bool has_variables() const { return data_->has_variables; }
  /// The value when each symbol has its hint and each variable is zero.
  int64_t hint() const { return data_->hint; }

  std::optional<int64_t> constant() const;
  /// The atom, if the expression is exactly one.
  const Atom* atom() const;

  friend bool operator==(Expr a, Expr b) { return a.data_ == b.data_; }

  struct Data {
    std::vector<Term> terms;
    uint64_t hash = 0;
    Interval range{0, 0};
    int64_t hint = 0;
    bool has_variables = false;
  };

private:
  friend Expr polynomial(std::vector<Term> terms);
  explicit Expr(const Data& data) : data_(&data) {}
  const Data* data_;
};

/// What polynomials are made of.
struct Atom {
  enum Kind : uint8_t { symbol, variable, floor_div, mod, min, max, nonneg };

  Kind kind = symbol;
  Expr a;           ///< The first operand, or a variable's extent.
  Expr b;           ///< The second operand.
  int id = 0;       ///< Of a variable.
  std::string name; ///< Of a symbol.
  Interval range;
  int64_t hint = 0;
  uint64_t hash = 0;
  bool has_variables = false;

  bool is_leaf() const { return kind == symbol || kind == variable; }
};

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator-(Expr a);
Expr operator*(Expr a, Expr b);
/// Division and remainder round down, as in Python.
Expr operator/(Expr a, Expr b);
Expr operator%(Expr a, Expr b);
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
/// 1 if `a >= 0`, else 0. Conditions are such values, and their product is their conjunction.
Expr nonneg(Expr a);

inline Expr ceil_div(Expr a, Expr b) { return (a + b - 1) / b; }
inline Expr round_up(Expr a, Expr b) { return ceil_div(a, b) * b; }
inline Expr less(Expr a, Expr b) { return nonneg(b - a - 1); }
inline Expr equal(Expr a, Expr b) { return nonneg(a - b) * nonneg(b - a); }
inline Expr within(Expr a, Expr extent) { return nonneg(a) * less(a, extent); }
Expr product(const std::vector<Expr>& factors);

/// True only if `a >= 0` for all values in range. False means "not known".
bool proves_nonneg(Expr a);
inline bool proves_within(Expr a, Expr extent) {
  return proves_nonneg(a) && proves_nonneg(extent - a - 1);
}
inline bool proves_multiple(Expr a, Expr factor) { return a % factor == 0; }

/// A bound, over symbols alone, on the magnitude of `a` and of everything computed on the way.
Expr magnitude(Expr a);

/// Replaces symbols and variables, and simplifies again. Remembers what it has rewritten.
class Substitution {
public:
  /// Gives the replacement for a symbol or variable, or nothing to keep it.
  using Rule = std::function<std::optional<Expr>(const Atom&)>;

  explicit Substitution(Rule rule) : rule_(std::move(rule)) {}
  /// Replaces the variable with id `k` by `values[k]`.
  explicit Substitution(std::vector<Expr> values);
  Substitution(int variable, Expr value);

  Expr operator()(Expr e);

private:
  Expr rewrite(const Atom* atom);
  Rule rule_;
  std::unordered_map<const Atom*, Expr> done_;
};

/// Calls `visit` once for each distinct atom in `e`, operands first.
void for_each_atom(Expr e, const std::function<void(const Atom&)>& visit);
bool uses_variable(Expr e, int id);

/// The value of `e`, given those of its symbols and variables. Saturates instead of overflowing.
int64_t evaluate(Expr e, const std::function<int64_t(const Atom&)>& leaf);

/// Variables print as `i<id>`.
std::string to_string(Expr e);

} // namespace hotpass

template <> struct std::hash<hotpass::Expr> {
  size_t operator()(hotpass::Expr e) const noexcept { return e.hash(); }
};
