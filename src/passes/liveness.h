#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace hotpass {

using NodeSet = std::unordered_set<const Node*>;

/// The nodes that the outputs and the effects of forward need, and the forward's parameters.
NodeSet forward_nodes(const Graph& graph);

} // namespace hotpass
