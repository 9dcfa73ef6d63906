#include "templates/attention/cpu/softmax_rows.h"

#include <algorithm>
#include <cmath>

#include "cpu/vectors.h"

namespace hotpass::cpu {
namespace {

using Scores [[gnu::vector_size(kScoreLanes * 4), gnu::aligned(4), gnu::may_alias]] = float;

[[gnu::always_inline]] inline float scale_row(float* scores, int64_t count, float scale) {
  Floats largest = Floats{} - INFINITY;
  for (int64_t k = 0; k < count; k += kScoreLanes) {
    Scores& x = *reinterpret_cast<Scores*>(scores + k);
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
    Floats x = *reinterpret_cast<Scores*>(scores + k) - shift;
    exp_in_place(x);
    *reinterpret_cast<Scores*>(scores + k) = x;
    sums += x;
  }
  float sum = 0;
  for (int lane = 0; lane < kScoreLanes; ++lane) sum += sums[lane];
  return sum;
}

[[gnu::always_inline]] inline void pull_row_back(float* gradients, const float* weights,
                                                 int64_t count, float mean, float scale) {
  for (int64_t k = 0; k < count; k += kScoreLanes) {
    Scores& g = *reinterpret_cast<Scores*>(gradients + k);
    g = *reinterpret_cast<const Scores*>(weights + k) * (g - mean) * scale;
  }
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
