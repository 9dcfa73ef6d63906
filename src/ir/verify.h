#pragma once

#include "ir/graph.h"

namespace hotpass {

/// Throws an `Error` unless the node's operands, arguments and types suit its operator.
void verify(const Node& node);

/// Verifies each node, and that values are defined before they are used.
void verify(const Graph& graph);

} // namespace hotpass
