#pragma once

#include <memory>

#include "ir/math.h"

namespace hotpass {

class Graph;

/// An argument of a node: whatever torch's schemas can hold, or a region.
struct Argument {
  /// The node's operand at this position.
  struct Operand {
    int index;
  };
  /// An entry of the table of Python objects.
  struct Object {
    int index;
  };
  /// A member of one of torch's enumerations, such as `format(preserve)`.
  struct Keyword {
    std::string kind, name;
  };
  /// A small graph of elementwise primitives that the node evaluates where it needs a value, such
  /// as attention's function of each score. It sees only its own parameters, which the node binds.
  struct Region {
    std::shared_ptr<const Graph> graph;
  };
  using List = std::vector<Argument>;
  using Variant = std::variant<std::monostate, Operand, Expr, double, bool, std::string, List,
                               DType, Device, Keyword, Object, Region>;

  Argument() = default;
  // NOLINTBEGIN(google-explicit-constructor): arguments are written as plain values.
  template <class T>
    requires(!std::is_same_v<T, Argument> && !std::is_same_v<T, int> && !std::is_same_v<T, Shape> &&
             std::is_constructible_v<Variant, T>)
  Argument(T item) : value(std::move(item)) {}
  Argument(int number) : value(Expr(number)) {}
  Argument(const Shape& shape) : value(List(shape.begin(), shape.end())) {}
  // NOLINTEND(google-explicit-constructor)

  bool is_none() const { return value.index() == 0; }
  template <class T> const T* get() const { return std::get_if<T>(&value); }

  /// The content, which must be a `T`.
  template <class T> const T& as() const {
    HOTPASS_CHECK(get<T>() != nullptr, "an argument is of the wrong kind");
    return *get<T>();
  }
  Shape shape() const;
  int64_t integer() const;

  Variant value;
};

/// Calls `visit` on each argument that is not a list, however deep it lies.
template <class Arguments, class Visit>
void for_each_leaf(Arguments& arguments, const Visit& visit) {
  for (auto& argument : arguments) {
    if (auto* list = std::get_if<Argument::List>(&argument.value)) {
      for_each_leaf(*list, visit);
    } else {
      visit(argument);
    }
  }
}

/// Equal in every bit, so that 0.0 differs from -0.0 and NaN equals itself. A region equals only
/// its own copies.
bool operator==(const Argument& a, const Argument& b);
uint64_t hash(const Argument& argument);

} // namespace hotpass
