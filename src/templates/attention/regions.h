#pragma once

#include "templates/attention/scores.h"

namespace hotpass {

/// A function of one score, and the tensors that it reads.
struct ScoreRegion {
  std::shared_ptr<const Graph> graph;
  std::vector<Value*> captures; ///< In memory. They bind the last parameters of the graph.

  /// An argument of `node`: a list of the region and its captures, or none if there is no graph.
  Argument as_argument(Node& node) const;
};

/// Moves the expressions `results`, which have the sizes of the scores, into a region. `inputs` are
/// the values that the kernel will supply, and become its first parameters.
///
/// What varies with queries alone or with keys alone is small, so it is computed ahead and
/// captured. So is what costs too much to compute again for each batch and head, unless
/// `avoids_matrices`.
ScoreRegion outline(const std::vector<Tensor>& inputs, const std::vector<Tensor>& results,
                    bool avoids_matrices);

} // namespace hotpass
