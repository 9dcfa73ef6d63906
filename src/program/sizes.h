#pragma once

#include <map>

#include "ir/type.h"

namespace hotpass {

/// A position in the array of a run's sizes.
using SizeSlot = int;

/// Every size that a program needs, each worked out once a run.
///
/// Symbols become known in epochs: the parameters give most, and each call whose result depends on
/// data gives more. An expression is evaluated as soon as all its symbols are known, since memory
/// is planned long before its first use.
class SizeTable {
public:
  /// Throws if `e` has a symbol that is not bound yet.
  SizeSlot add(Expr e) { return add(Shape{e}); }
  /// The first of adjacent slots.
  SizeSlot add(const Shape& shape);
  void expect_bound(Expr e) const { std::ignore = epoch_of(e); }
  /// The first in which all its symbols are known.
  size_t epoch_of(Expr e) const;

  /// If `e` is a symbol that has no value yet, the slot that the next epoch must give one.
  std::optional<SizeSlot> bind(Expr e);
  /// Gives the new epoch's number.
  size_t start_epoch();

  /// The array for a new run, with the constants filled in.
  std::vector<int64_t> start_run() const { return constants_; }
  void evaluate_epoch(size_t epoch, std::vector<int64_t>& values) const;
  int64_t evaluate(Expr e, const std::vector<int64_t>& values) const;
  /// What the symbols stood for in a run, by name.
  std::map<std::string, int64_t, std::less<>> symbols_in(const std::vector<int64_t>& values) const;

private:
  struct ShapeHash {
    size_t operator()(const Shape& shape) const;
  };
  struct Symbol {
    SizeSlot slot;
    size_t epoch;
  };

  std::vector<int64_t> constants_;
  std::unordered_map<const Atom*, Symbol> symbols_;
  std::unordered_map<Shape, SizeSlot, ShapeHash> shapes_;
  std::vector<std::vector<std::pair<SizeSlot, Expr>>> epochs_{1};
};

} // namespace hotpass
