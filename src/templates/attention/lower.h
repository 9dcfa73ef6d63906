#pragma once

#include "ir/graph.h"
#include "ir/target.h"

namespace hotpass {

/// Reads the structure of each attention mask from its index expressions, and hands the attention
/// that our kernels cannot run to ATen.
Graph lower_attention(const Graph& graph, const Options& options);

} // namespace hotpass
