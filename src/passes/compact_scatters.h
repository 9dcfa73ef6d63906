#pragma once

#include "ir/graph.h"

namespace hotpass {

/// If `compact_scatters` made `table`, the vector of the rows outside which it is zero. Else null.
Value* compacted_rows(Value* table);

} // namespace hotpass
