#pragma once

#include "symbolic/expr.h"

namespace hotpass {

/// How many atoms `e` has when it is written out. Evaluating or printing it takes as long, and
/// each substitution into nested divisions can double that, however little memory it takes.
int64_t written_length(Expr e);

} // namespace hotpass
