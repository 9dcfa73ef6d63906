#pragma once

#include "ir/graph.h"

namespace hotpass {

/// Throws an `Error` unless the node's operands, arguments and types suit its operator.
void verify(const Node& node);

/// Verifies each node, and that values are defined before they are used.
void verify(const Graph& graph);

/// Checks that what a function returns lies in memory.
void verify_results(const Graph& function);

/// Whether a region may have such a node in its body.
bool may_stand_in_region(Op op);

} // namespace hotpass
