#pragma once

#include "passes/liveness.h"

namespace hotpass {

/// Whether a reduction is so short that it is written out inside each kernel that reads it.
bool is_unrolled(const Node& node);

/// Whether a scan runs down the columns of its kernel, with vectors across its axis. It does if
/// enough elements lie between two neighbours on that axis.
bool scans_columns(const Node& scan);

/// Whether a node is a view, or a conversion to a wider dtype. Storing its operand is never worse
/// than storing its result.
bool is_view_like(const Node& node);

/// Decides which values are computed once and stored. The others are computed again inside each
/// kernel that needs them, which is free until it means reading more bytes or long arithmetic.
/// Fusion may still keep a stored value in registers, if all its readers join its kernel.
///
/// With `only`, the users outside that set do not count.
PerValue<bool> choose_stored(const Graph& graph, const NodeSet* only = nullptr);

} // namespace hotpass
