#pragma once

#include <cmath>
#include <numbers>

#include "cpu/gemm.h"

/// Vectors for the CPU kernels that are written by hand.
namespace hotpass::cpu {

using Floats [[gnu::vector_size(32)]] = float;
using Doubles [[gnu::vector_size(32)]] = double;

/// Good to one unit in the last place. Results below the normal range are 0, and those above 2^127
/// may be infinite.
[[gnu::always_inline]] inline void exp_in_place(Floats& x) {
  using Integers [[gnu::vector_size(sizeof x)]] = int32_t;
  constexpr float kLowest = -87.3F;
  constexpr float kHighest = 88.5F;
  constexpr float kRounder = 0x1.8p23F; // Adding it leaves the nearest integer in the low bits.
  constexpr float kLogTwoHigh = 0x1.62e4p-1F;
  constexpr auto kLogTwoLow = static_cast<float>(std::numbers::ln2 - kLogTwoHigh);
  x = x > kHighest ? Floats{} + kHighest : x;
  const Floats shifted = x * std::numbers::log2e_v<float> + kRounder;
  const Floats twos = shifted - kRounder;
  const Floats rest = x - twos * kLogTwoHigh - twos * kLogTwoLow;
  Floats series = rest * (1.0F / 5040) + 1.0F / 720;
#pragma GCC unroll 8
  for (float coefficient : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * rest + coefficient;
  const Integers power = ((reinterpret_cast<Integers>(shifted) + 127) & 0xff) << 23;
  x = x < kLowest ? Floats{} : series * reinterpret_cast<Floats>(power);
}

[[gnu::always_inline]] inline void exp_in_place(Doubles& x) {
  for (int lane = 0; lane < 4; ++lane) x[lane] = std::exp(x[lane]);
}

#ifdef __x86_64__
template <auto function, class... Arguments>
[[gnu::target("avx2,fma")]] auto with_avx2(Arguments... arguments) {
  return function(arguments...);
}
#endif

/// Calls a copy of `function`, which is always inlined, that is compiled for this processor's
/// vectors.
template <auto function, class... Arguments> auto vectorized(Arguments... arguments) {
#ifdef __x86_64__
  static const bool has_avx2 = has_gemm();
  if (has_avx2) return with_avx2<function>(arguments...);
#endif
  return function(arguments...);
}

} // namespace hotpass::cpu
