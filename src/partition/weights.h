#pragma once

#include "passes/liveness.h"

namespace hotpass {

/// Marks what forward computes from the parameters at these positions alone, so that backward
/// computes it again. Saving a cast of a sharded weight would keep a whole copy on every rank.
void mark_weights(Graph& joint, std::span<const int> positions);

/// The nodes that decode the factor of a matmul from packed weights, such as 4-bit ones. Backward
/// decodes them again, since saving them would undo what the packing is for.
NodeSet find_decoding(const Graph& joint);

} // namespace hotpass
