#pragma once

#include "ops/call.h"

namespace hotpass {

/// A position along an axis of `size` elements, where a negative one counts from the end.
inline Expr wrap(Expr position, Expr size) { return position + size * less(position, 0); }

/// Where a slice starts, by Python's rules. `k` is the position of its `start` argument.
inline Expr slice_start(const Call& c, size_t k, Expr size) {
  constexpr int64_t kFar = int64_t{1} << 60; // Torch writes "no limit" as the extreme i64.
  if (!c.has(k) || c.size(k).range().high < -kFar) return 0;
  return c.size(k).range().low > kFar ? size : min(max(wrap(c.size(k), size), 0), size);
}

} // namespace hotpass
