#pragma once

#include <cstdint>

/// What attention does to a row of scores between its matmuls. Each row has room for a whole
/// number of `kScoreLanes`, and the scores that fill it up are hidden: they are minus infinity.
namespace hotpass::cpu {

constexpr int64_t kScoreLanes = 8;

/// Multiplies the scores by `scale`, and gives the largest that is not NaN. This is a pass of its
/// own because a fused multiply-add would not take the largest to exactly 0.
float scale_scores(float* scores, int64_t count, float scale);
/// Replaces each x by exp(x - shift), which is at most about 1, and gives their sum.
float exponentiate(float* scores, int64_t count, float shift);
/// Replaces each gradient g of a weight w by w * (g - mean) * scale.
void pull_back(float* gradients, const float* weights, int64_t count, float mean, float scale);

} // namespace hotpass::cpu
