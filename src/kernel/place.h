#pragma once

#include "ir/type.h"

namespace hotpass {

/// Where a value is: `type` gives its strides and its offset in `buffer`.
struct Place {
  int buffer = -1;
  Type type;
};

/// The position in its buffer of the element of `place` at `at`.
inline Expr position_in(const Place& place, const Shape& at) {
  return place.type.offset + dot(at, place.type.strides);
}

} // namespace hotpass
