#pragma once

#include "ops/attention.h"
#include "templates/attention/masks.h"

namespace hotpass {

/// No score overcomes a mask of this or less.
constexpr double kUnreachableScore = -1e20;

/// What an attention does to the dot products before its softmax, as a mask and a function:
///
///     where(seen, tanh(s * 0.1) * 50, -inf)   =>   mask: seen, modified: tanh(s * 0.1) * 50
///     s * 0.125 + where(seen, 0, -inf)        =>   mask: seen, scale: 0.125
///
/// A finite score is a number like any other, unless it is too low for a real score to reach. Even
/// then, a query that has only such scores gives them equal weights. So they count as masked only
/// if no query can be left with nothing, and otherwise just tell which tiles can be skipped. A term
/// that all heads share may be a padding mask, and so may leave a query with nothing too.
struct ScoreFunction {
  explicit ScoreFunction(const AttentionInputs& inputs);

  ScoreLifter lifter;
  Shape sizes; ///< Of the scores.
  std::vector<Condition> conditions;
  MaskStructure mask;          ///< Of the conditions.
  Tensor modified;             ///< Where they hold.
  std::optional<double> scale; ///< If `modified` is a positive multiple of the dot products.
  Tensor is_needed;            ///< If not null, the scores where it is false have no weight.
};

} // namespace hotpass
