#pragma once

#include "ops/tensor.h"

namespace hotpass {

/// The entries along the first axis of `x` that the vector `rows` names.
Tensor pick_rows(Tensor x, Tensor rows);

/// The rows of a matrix, sorted so that those that count come first. In eager, an ignored row whose
/// logits are not finite has a gradient of NaN, which reaches all of the weight's. Such rows come
/// next, and at least one more row is kept than counts, so the first of them has the same effect.
struct RowPermutation {
  Tensor counts; ///< For each row, whether it counts or is not finite.
  Tensor place;  ///< Where each row goes.
  Tensor order;  ///< Which row goes to each place that is kept.

  /// The rows that are kept.
  Tensor shrink(Tensor x) const;
  /// All rows, from those that were kept. The others are zero.
  Tensor expand(Tensor x) const;
};

/// Sorts by the bools `counts`. `statistic` is null, or a number for each row that is finite if the
/// row is. Forward posts the number of ignored rows as the graph's asynchronous scalar `number`.
/// The nodes that wait for it take the marks and the origin of `model`.
RowPermutation sort_rows(Tensor counts, Tensor statistic, int64_t number, const Node& model);

/// Hoists each `runtime.post` above as many library calls as its count does not depend on.
Graph advance_posts(const Graph& graph);

} // namespace hotpass
