#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace hotpass {

/// Stands for "no bound". Saturating arithmetic keeps it, and its negative, fixed.
constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();

constexpr int64_t saturate(__int128 value) {
  return static_cast<int64_t>(std::clamp<__int128>(value, -kUnbounded, kUnbounded));
}

constexpr int64_t saturating_multiply(int64_t a, int64_t b) {
  return saturate(static_cast<__int128>(a) * b);
}

constexpr int64_t saturating_add(int64_t a, int64_t b) {
  return saturate(static_cast<__int128>(a) + b);
}

/// Division that rounds down. Dividing by zero gives zero: it only happens in sizes of empty
/// tensors, whose elements nobody visits.
constexpr int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

constexpr int64_t floor_remainder(int64_t a, int64_t b) {
  return b == 0 ? 0 : a - floor_divide(a, b) * b;
}

/// The integers from `low` to `high`, both included.
struct Interval {
  int64_t low = -kUnbounded;
  int64_t high = kUnbounded;

  friend constexpr Interval operator+(Interval a, Interval b) {
    bool no_low = a.low == -kUnbounded || b.low == -kUnbounded;
    bool no_high = a.high == kUnbounded || b.high == kUnbounded;
    return {no_low ? -kUnbounded : saturating_add(a.low, b.low),
            no_high ? kUnbounded : saturating_add(a.high, b.high)};
  }

  friend constexpr Interval operator*(Interval a, Interval b) {
    auto [low, high] =
        std::minmax({saturating_multiply(a.low, b.low), saturating_multiply(a.low, b.high),
                     saturating_multiply(a.high, b.low), saturating_multiply(a.high, b.high)});
    return {low, high};
  }
};

} // namespace hotpass
