#pragma once

#include "ir/graph.h"
#include "ir/target.h"

namespace hotpass {

/// Replaces each `dense_attention` and its backward by our kernels, with masks and functions of the
/// scores moved into them. What they cannot run goes to ATen's kernels, or else to matmuls.
Graph lower_attention(const Graph& graph, const Options& options);

} // namespace hotpass
