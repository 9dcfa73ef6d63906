#pragma once

#include "ir/graph.h"

namespace hotpass {

/// Throws an `Error` unless the node's operands, arguments and types suit its operator.
void verify(const Node& node);

/// Verifies each node, and that values are defined before they are used.
void verify(const Graph& graph);

/// Checks that what a function returns lies in memory.
void verify_results(const Graph& function);

/// What is wrong with `math` on these dtypes, in a graph or in a kernel. Empty if nothing is.
std::string_view broken_dtype_rule(Math math, std::span<const DType> operands, DType result);

/// Whether a region may have such a node in its body.
bool may_stand_in_region(Op op);

} // namespace hotpass
