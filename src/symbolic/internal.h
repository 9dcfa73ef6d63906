#pragma once

// Shared by the files of the simplifier, and by nothing else.

#include <mutex>

#include "support/hash.h"
#include "support/interrupt.h"
#include "symbolic/expr.h"

namespace hotpass {

/// Sorts, merges and interns `terms`. Applies no rule.
Expr polynomial(std::vector<Term> terms);

/// Interns an operation as it stands. Applies no rule.
Expr operation(Atom::Kind kind, Expr a, Expr b = 0);

/// The value of an operation on numbers.
int64_t apply(Atom::Kind kind, int64_t a, int64_t b);

/// Joins digits that division and remainder took apart: `x / n * n + x % n` is `x`.
Expr recombine(Expr sum);

/// `a` as `factor * high + low` with `0 <= low < factor`, if that can be shown.
struct Digits {
  Expr high, low;
};
std::optional<Digits> split_digits(Expr a, Expr factor);

/// Guards every table of the simplifier. No expression is made while it is held.
std::mutex& table_mutex();

/// The results of a pure function of two expressions. Layers repeat, so most calls do too.
template <class Result> class Memo {
public:
  template <class Compute> Result operator()(Expr a, Expr b, const Compute& compute) {
    allow_interrupt(); // Every stage of the compiler passes here often.
    {
      std::lock_guard lock(table_mutex());
      if (auto found = results_.find({a, b}); found != results_.end()) return found->second;
    }
    Result result = compute(); // Unlocked, because it may come back here.
    std::lock_guard lock(table_mutex());
    return results_.emplace(std::pair(a, b), result).first->second;
  }

private:
  struct Hash {
    size_t operator()(const std::pair<Expr, Expr>& key) const {
      return mix(key.first.hash(), key.second.hash());
    }
  };
  std::unordered_map<std::pair<Expr, Expr>, Result, Hash> results_;
};

} // namespace hotpass
