#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace hotpass {

using NodeSet = std::unordered_set<const Node*>;

/// The tangents and all that they reach. That belongs to backward, though tracing may not have
/// marked it so.
NodeSet nodes_after_tangents(const Graph& graph);

/// The forward's parameters, and the nodes that its outputs, its effects and the values that it is
/// told to `save` need.
NodeSet forward_nodes(const Graph& graph);

/// The parameters, and the nodes that a result or an effect depends on.
NodeSet live_nodes(const Graph& graph);

} // namespace hotpass
