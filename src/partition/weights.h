#pragma once

#include "ir/graph.h"

namespace hotpass {

/// Marks what forward computes from the parameters at these positions alone, so that backward
/// computes it again. Saving a cast of a sharded weight would keep a whole copy on every rank.
void mark_weights(Graph& joint, std::span<const int> positions);

} // namespace hotpass
