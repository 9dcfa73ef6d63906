#pragma once

#include <cstdint>

/// What attention does to a row of scores between its products. Each row has room for a whole
/// number of `kScoreLanes`, and the scores that fill it up are hidden: they are minus infinity.
namespace hotpass::cpu {

constexpr int64_t kScoreLanes = 8;

/// Ignores NaNs.
float largest_score(const float* scores, int64_t count);
/// Replaces each x by exp(x * scale - shift), which is at most about 1, and gives their sum.
float exponentiate(float* scores, int64_t count, float scale, float shift);
/// Replaces each gradient g of a weight w by w * (g - mean) * scale.
void pull_back(float* gradients, const float* weights, int64_t count, float mean, float scale);

} // namespace hotpass::cpu
