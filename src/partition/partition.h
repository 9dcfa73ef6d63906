#pragma once

#include "ir/graph.h"
#include "ir/target.h"

namespace hotpass {

struct Partition {
  /// Gives the joint graph's outputs, then the saved tensors, then the saved sizes.
  Graph forward{"forward"};
  /// Takes the saved sizes, the saved tensors and the tangents, and gives the gradients.
  Graph backward{"backward"};
  size_t saved_tensors = 0;
  size_t saved_sizes = 0;
};

/// What holding one byte from forward to backward costs, in bytes moved. Where it is above zero,
/// matmuls and other heavy work may be done twice as well.
struct Prices {
  int64_t early = 0;
  int64_t late = 0;
  double early_share = 1; ///< The fraction of forward's nodes, from its start, at the early price.
};

/// Splits a joint graph. A minimum cut chooses what forward saves and what backward computes
/// again, so that the two together move the fewest bytes.
Partition partition(const Graph& joint, const Options& options, const Prices& prices = {});

} // namespace hotpass
