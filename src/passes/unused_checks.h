#pragma once

#include "ir/graph.h"

namespace hotpass {

/// Kernels check an index where they use it, and compute only the elements that are read. In
/// `table[ids][:4]` that would leave most of `ids` unchecked, where eager raises. So a gather,
/// scatter or `require` of forward that may not be computed in full gets a check of its own:
///
///     %ok = bit_and(le(0, %ids), lt(%ids, rows))
///     %_ = output(require(%ok, %ok, "index out of range")) effect
///
/// A call that no rule has taken may check its operands in any way. So if forward has one whose
/// results nothing uses, it is marked as an effect.
///
/// `graph` must not have been pruned yet.
Graph keep_unused_checks(Graph graph);

} // namespace hotpass
