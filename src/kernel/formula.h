#pragma once

#include <map>

#include "ir/graph.h"
#include "kernel/kernel.h"
#include "kernel/place.h"

namespace hotpass {

/// Writes into a kernel the code that computes elements of a graph's values. It goes back through
/// the graph until it meets values that have a place, and loads those.
class FormulaWriter : public KernelBuilder {
public:
  FormulaWriter(const PerValue<Place>& places, Expr rows, Expr columns)
      : KernelBuilder(rows, columns), places_(places) {}

  /// The element of `value` at `at`. Where `guard` is false, `at` may be out of range: nothing is
  /// then read or checked, and the result means nothing.
  Id element(const Value* value, const Shape& at, Expr guard = 1);

  /// Says that `id` is the element of `value` at `at`.
  void bind(const Value* value, const Shape& at, Id id) { known_.emplace(value, Known{at, 1, id}); }

  /// Like `element`, but computed even if the value has a place.
  Id compute(const Node& node, const Shape& at, Expr guard = 1);

  /// The coordinates that a gather or a scatter reaches for its element `at`.
  Shape follow_indices(const Node& node, const Shape& at, Expr guard = 1);

  std::vector<const Origin*> origins;

private:
  Id read(const Place& place, const Shape& at, Expr guard);
  Id require(const Node& node, Id condition, Id value, Expr guard, std::string_view problem);
  Id unrolled(const Node& node, Shape at, Expr guard);

  struct Known {
    Shape at;
    Expr guard;
    Id id;
  };
  const PerValue<Place>& places_;
  std::unordered_multimap<const Value*, Known> known_;
};

} // namespace hotpass
