#include "templates/attention/cpu/softmax_rows.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "cpu/gemm.h"

namespace hotpass::cpu {
namespace {

using Floats [[gnu::vector_size(kScoreLanes * 4), gnu::aligned(4), gnu::may_alias]] = float;
using Integers [[gnu::vector_size(kScoreLanes * 4)]] = int32_t;

/// Good to one unit in the last place. Results below the normal range are 0.
[[gnu::always_inline]] inline void exp_in_place(Floats& x) {
  constexpr float kLowest = -87.3F;
  constexpr float kRounder = 0x1.8p23F; // Adding it leaves the nearest integer in the low bits.
  constexpr float kLogTwoHigh = 0x1.62e4p-1F;
  constexpr auto kLogTwoLow = static_cast<float>(std::numbers::ln2 - kLogTwoHigh);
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

[[gnu::always_inline]] inline float scale_row(float* scores, int64_t count, float scale) {
  Floats largest = Floats{} - INFINITY;
  for (int64_t k = 0; k < count; k += kScoreLanes) {
    Floats& x = *reinterpret_cast<Floats*>(scores + k);
    x *= scale;
    largest = x > largest ? x : largest;
  }
  float result = -INFINITY;
  for (int lane = 0; lane < kScoreLanes; ++lane) result = std::max(result, +largest[lane]);
  return result;
}

[[gnu::always_inline]] inline float exponentiate_row(float* scores, int64_t count, float shift) {
  Floats sums{};
  for (int64_t k = 0; k < count; k += kScoreLanes) {
    Floats& x = *reinterpret_cast<Floats*>(scores + k);
    x -= shift;
    exp_in_place(x);
    sums += x;
  }
  float sum = 0;
  for (int lane = 0; lane < kScoreLanes; ++lane) sum += sums[lane];
  return sum;
}

[[gnu::always_inline]] inline void pull_row_back(float* gradients, const float* weights,
                                                 int64_t count, float mean, float scale) {
  for (int64_t k = 0; k < count; k += kScoreLanes) {
    Floats& g = *reinterpret_cast<Floats*>(gradients + k);
    g = *reinterpret_cast<const Floats*>(weights + k) * (g - mean) * scale;
  }
}

#ifdef __x86_64__
template <auto function, class... Arguments>
[[gnu::target("avx2,fma")]] auto with_avx2(Arguments... arguments) {
  return function(arguments...);
}
#endif

/// Calls a copy of `function` that is compiled for this processor's vectors.
template <auto function, class... Arguments> auto vectorized(Arguments... arguments) {
#ifdef __x86_64__
  static const bool has_avx2 = has_gemm();
  if (has_avx2) return with_avx2<function>(arguments...);
#endif
  return function(arguments...);
}

} // namespace

float scale_scores(float* scores, int64_t count, float scale) {
  return vectorized<scale_row>(scores, count, scale);
}

float exponentiate(float* scores, int64_t count, float shift) {
  return vectorized<exponentiate_row>(scores, count, shift);
}

void pull_back(float* gradients, const float* weights, int64_t count, float mean, float scale) {
  vectorized<pull_row_back>(gradients, weights, count, mean, scale);
}

} // namespace hotpass::cpu
