// Interning, and the ring operations.

#include <pthread.h>

#include <deque>

#include "symbolic/internal.h"

namespace hotpass {
namespace {

/// Holds one copy of each distinct item for the life of the process.
template <class Item> class Pool {
public:
  template <class Same> const Item* intern(Item item, const Same& same) {
    std::lock_guard lock(table_mutex());
    for (auto [it, end] = index_.equal_range(item.hash); it != end; ++it) {
      if (same(*it->second, item)) return it->second;
    }
    const Item* kept = &items_.emplace_back(std::move(item));
    index_.emplace(kept->hash, kept);
    return kept;
  }

private:
  std::deque<Item> items_;
  std::unordered_multimap<uint64_t, const Item*> index_;
};

Expr intern(Atom atom) {
  static auto& pool = *new Pool<Atom>;
  atom.hash =
      mix(mix(mix(atom.kind, atom.id), hash_text(atom.name)), mix(atom.a.hash(), atom.b.hash()));
  return Expr(*pool.intern(std::move(atom), [](const Atom& x, const Atom& y) {
    return x.kind == y.kind && x.a == y.a && x.b == y.b && x.id == y.id && x.name == y.name &&
           x.range.low == y.range.low && x.hint == y.hint;
  }));
}

int64_t narrow(__int128 value) {
  if (value >= kUnbounded || value <= -kUnbounded) fail<Overflow>("a size exceeds 64 bits");
  return static_cast<int64_t>(value);
}

// The order depends on structure alone, so that every process generates the same code.
bool atom_before(const Atom* x, const Atom* y) {
  return std::tie(x->has_variables, x->kind, x->id, x->name, x->hash, x->range.low, x->hint) <
         std::tie(y->has_variables, y->kind, y->id, y->name, y->hash, y->range.low, y->hint);
}

bool term_before(const Term& x, const Term& y) {
  if (x.factors.size() != y.factors.size()) return x.factors.size() > y.factors.size();
  return std::lexicographical_compare(x.factors.begin(), x.factors.end(), y.factors.begin(),
                                      y.factors.end(), atom_before);
}

Term multiply(const Term& x, const Term& y) {
  Term term{narrow(static_cast<__int128>(x.coefficient) * y.coefficient), {}};
  std::merge(x.factors.begin(), x.factors.end(), y.factors.begin(), y.factors.end(),
             std::back_inserter(term.factors), atom_before);
  auto same_condition = [](const Atom* p, const Atom* q) {
    return p == q && p->kind == Atom::nonneg;
  };
  term.factors.erase(std::unique(term.factors.begin(), term.factors.end(), same_condition),
                     term.factors.end());
  return term;
}

Interval range_of(Atom::Kind kind, Interval a, Interval b) {
  switch (kind) {
  case Atom::floor_div: {
    if (b.low < 0) return {};
    // The quotient is largest in magnitude for the smallest divisor.
    int64_t least = std::max<int64_t>(b.low, 1);
    int64_t most = b.low == 0 ? kUnbounded : b.high;
    int64_t low = a.low == -kUnbounded ? a.low : floor_divide(a.low, a.low < 0 ? least : most);
    int64_t high = a.high == kUnbounded ? a.high : floor_divide(a.high, a.high < 0 ? most : least);
    return {low, high};
  }
  case Atom::mod:
    if (b.low < 0) return {};
    return {0, b.high == kUnbounded ? b.high : std::max<int64_t>(b.high - 1, 0)};
  case Atom::min: return {std::min(a.low, b.low), std::min(a.high, b.high)};
  case Atom::max: return {std::max(a.low, b.low), std::max(a.high, b.high)};
  default: return {0, 1};
  }
}

} // namespace

std::mutex& table_mutex() {
  static std::mutex* const mutex = [] {
    // A forked child must not inherit the lock from a thread that it does not have.
    auto unlock = [] { table_mutex().unlock(); };
    auto* made = new std::mutex;
    pthread_atfork([] { table_mutex().lock(); }, unlock, unlock);
    return made;
  }();
  return *mutex;
}

Expr polynomial(std::vector<Term> terms) {
  static auto& pool = *new Pool<Expr::Data>;
  std::sort(terms.begin(), terms.end(), term_before);
  Expr::Data data;
  for (Term& term : terms) {
    if (!data.terms.empty() && data.terms.back().factors == term.factors) {
      int64_t& sum = data.terms.back().coefficient;
      sum = narrow(static_cast<__int128>(sum) + term.coefficient);
    } else {
      data.terms.push_back(std::move(term));
    }
  }
  std::erase_if(data.terms, [](const Term& term) { return term.coefficient == 0; });
  for (const Term& term : data.terms) {
    Interval range{term.coefficient, term.coefficient};
    int64_t hint = term.coefficient;
    data.hash = mix(data.hash, term.coefficient);
    for (const Atom* atom : term.factors) {
      range = range * atom->range;
      hint = saturating_multiply(hint, atom->hint);
      data.hash = mix(data.hash, atom->hash);
      data.has_variables |= atom->has_variables;
    }
    data.range = data.range + range;
    data.hint = saturating_add(data.hint, hint);
  }
  return Expr(*pool.intern(std::move(data),
                           [](const auto& x, const auto& y) { return x.terms == y.terms; }));
}

int64_t apply(Atom::Kind kind, int64_t a, int64_t b) {
  switch (kind) {
  case Atom::floor_div: return floor_divide(a, b);
  case Atom::mod: return floor_remainder(a, b);
  case Atom::min: return std::min(a, b);
  case Atom::max: return std::max(a, b);
  default: return a >= 0;
  }
}

Expr operation(Atom::Kind kind, Expr a, Expr b) {
  return intern({.kind = kind,
                 .a = a,
                 .b = b,
                 .range = range_of(kind, a.range(), b.range()),
                 .hint = apply(kind, a.hint(), b.hint()),
                 .has_variables = a.has_variables() || b.has_variables()});
}

Expr::Expr(int64_t value) {
  static const Data* const small[] = {polynomial({}).data_, polynomial({{1, {}}}).data_};
  data_ = value == 0 || value == 1 ? small[value] : polynomial({{value, {}}}).data_;
}

Expr::Expr(const Atom& atom) : Expr(polynomial({{1, {&atom}}})) {}

Expr Expr::symbol(const std::string& name, int64_t minimum, int64_t hint) {
  return intern({.kind = Atom::symbol, .name = name, .range = {minimum, kUnbounded}, .hint = hint});
}

Expr Expr::variable(int id, Expr extent) {
  if (extent == 1 || extent == 0) return 0;
  int64_t most = extent.range().high;
  return intern({.kind = Atom::variable,
                 .a = extent,
                 .id = id,
                 .range = {0, most == kUnbounded ? most : std::max<int64_t>(most - 1, 0)},
                 .has_variables = true});
}

std::optional<int64_t> Expr::constant() const {
  if (terms().empty()) return 0;
  if (terms().size() == 1 && terms()[0].factors.empty()) return terms()[0].coefficient;
  return std::nullopt;
}

const Atom* Expr::atom() const {
  bool single =
      terms().size() == 1 && terms()[0].coefficient == 1 && terms()[0].factors.size() == 1;
  return single ? terms()[0].factors[0] : nullptr;
}

Expr operator+(Expr a, Expr b) {
  if (a == 0) return b;
  if (b == 0) return a;
  static auto& memo = *new Memo<Expr>;
  return memo(a, b, [&] {
    std::vector<Term> terms = a.terms();
    terms.insert(terms.end(), b.terms().begin(), b.terms().end());
    return recombine(polynomial(std::move(terms)));
  });
}

Expr operator*(Expr a, Expr b) {
  if (a == 1) return b;
  if (b == 1) return a;
  static auto& memo = *new Memo<Expr>;
  return memo(a, b, [&] {
    std::vector<Term> terms;
    for (const Term& x : a.terms()) {
      for (const Term& y : b.terms()) terms.push_back(multiply(x, y));
    }
    return polynomial(std::move(terms));
  });
}

Expr operator-(Expr a) { return a * -1; }
Expr operator-(Expr a, Expr b) { return a + -b; }

Expr product(const std::vector<Expr>& factors) {
  Expr result = 1;
  for (Expr factor : factors) result = result * factor;
  return result;
}

} // namespace hotpass
