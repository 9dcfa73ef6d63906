#pragma once

#include "passes/liveness.h"

namespace hotpass {

/// Cuts forward into segments at its narrowest places, such as between layers, and marks the values
/// that cross a cut. If those are saved, backward never has to compute more than one segment at a
/// time. As in square-root checkpointing, there are as many cuts as make the bytes that cross them
/// about equal to the bytes that one segment stores.
PerValue<bool> find_crossings(const Graph& graph, const NodeSet& forward,
                              const PerValue<bool>& stored);

} // namespace hotpass
