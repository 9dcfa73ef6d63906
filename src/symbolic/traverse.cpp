// Substitution, evaluation and printing.

#include <unordered_set>

#include "symbolic/internal.h"

namespace hotpass {
namespace {

void visit_atoms(Expr e, std::unordered_set<const Atom*>& seen,
                 const std::function<void(const Atom&)>& visit) {
  for (const Term& term : e.terms()) {
    for (const Atom* atom : term.factors) {
      if (!seen.insert(atom).second) continue;
      if (!atom->is_leaf()) {
        visit_atoms(atom->a, seen, visit);
        visit_atoms(atom->b, seen, visit);
      }
      visit(*atom);
    }
  }
}

std::string operand_text(Expr e) {
  bool bare = (e.atom() != nullptr) || e.constant().value_or(-1) >= 0;
  return bare ? to_string(e) : str('(', e, ')');
}

std::string atom_text(const Atom* atom) {
  switch (atom->kind) {
  case Atom::symbol: return atom->name;
  case Atom::variable: return str('i', atom->id);
  case Atom::floor_div: return str('(', operand_text(atom->a), " // ", operand_text(atom->b), ')');
  case Atom::mod: return str('(', operand_text(atom->a), " % ", operand_text(atom->b), ')');
  case Atom::min: return str("min(", atom->a, ", ", atom->b, ')');
  case Atom::max: return str("max(", atom->a, ", ", atom->b, ')');
  default: return str("nonneg(", atom->a, ')');
  }
}

} // namespace

Substitution::Substitution(std::vector<Expr> values)
    : rule_([values = std::move(values)](const Atom& atom) {
        bool known = atom.kind == Atom::variable && static_cast<size_t>(atom.id) < values.size();
        return known ? std::optional(values[atom.id]) : std::nullopt;
      }) {}

Substitution::Substitution(int variable, Expr value)
    : rule_([=](const Atom& atom) {
        bool match = atom.kind == Atom::variable && atom.id == variable;
        return match ? std::optional(value) : std::nullopt;
      }) {}

Expr Substitution::operator()(Expr e) {
  if (e.constant()) return e;
  Expr sum = 0;
  for (const Term& term : e.terms()) {
    Expr value = term.coefficient;
    for (const Atom* atom : term.factors) value = value * rewrite(atom);
    sum = sum + value;
  }
  return sum;
}

Expr Substitution::rewrite(const Atom* atom) {
  if (auto found = done_.find(atom); found != done_.end()) return found->second;
  auto compute = [&]() -> Expr {
    if (auto replacement = atom->is_leaf() ? rule_(*atom) : std::nullopt) return *replacement;
    Expr a = (*this)(atom->a);
    Expr b = (*this)(atom->b);
    if (a == atom->a && b == atom->b) return Expr(*atom);
    switch (atom->kind) {
    case Atom::variable: return Expr::variable(atom->id, a);
    case Atom::floor_div: return a / b;
    case Atom::mod: return a % b;
    case Atom::min: return min(a, b);
    case Atom::max: return max(a, b);
    default: return nonneg(a);
    }
  };
  return done_.emplace(atom, compute()).first->second;
}

void for_each_atom(Expr e, const std::function<void(const Atom&)>& visit) {
  if (e.constant()) return;
  std::unordered_set<const Atom*> seen;
  visit_atoms(e, seen, visit);
}

bool uses_variable(Expr e, int id) {
  if (!e.has_variables()) return false;
  bool found = false;
  for_each_atom(e,
                [&](const Atom& atom) { found |= atom.kind == Atom::variable && atom.id == id; });
  return found;
}

int64_t evaluate(Expr e, const std::function<int64_t(const Atom&)>& leaf) {
  if (auto value = e.constant()) return *value;
  int64_t sum = 0;
  for (const Term& term : e.terms()) {
    int64_t value = term.coefficient;
    for (const Atom* atom : term.factors) {
      int64_t factor = atom->is_leaf()
                           ? leaf(*atom)
                           : apply(atom->kind, evaluate(atom->a, leaf), evaluate(atom->b, leaf));
      value = saturating_multiply(value, factor);
    }
    sum = saturating_add(sum, value);
  }
  return sum;
}

std::string to_string(Expr e) {
  if (auto value = e.constant()) return str(*value);
  std::string text;
  for (const Term& term : e.terms()) {
    bool negative = term.coefficient < 0;
    text += text.empty() ? (negative ? "-" : "") : (negative ? " - " : " + ");
    int64_t size = std::abs(term.coefficient);
    if (size != 1 || term.factors.empty()) text += str(size, term.factors.empty() ? "" : "*");
    text += join(term.factors, "*", atom_text);
  }
  return text;
}

} // namespace hotpass
