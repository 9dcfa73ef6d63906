#pragma once

#include "ir/graph.h"

namespace hotpass {

struct Partition {
  /// Gives the joint graph's outputs, then the saved tensors, then the saved sizes.
  Graph forward{"forward"};
  /// Takes the saved sizes, the saved tensors and the tangents, and gives the gradients.
  Graph backward{"backward"};
  size_t saved_tensors = 0;
  size_t saved_sizes = 0;
};

/// Splits a joint graph. A minimum cut chooses what forward saves and what backward computes
/// again, so that the two together move the fewest bytes.
Partition partition(const Graph& joint);

} // namespace hotpass
