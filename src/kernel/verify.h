#pragma once

#include "kernel/kernel.h"

namespace hotpass {

/// Throws an `Error` that names the instruction, unless this is a legal kernel or hook before
/// lowering.
void verify(const Kernel& kernel);

/// Likewise, for one that the compiler made: the error is internal, and shows the whole kernel.
void verify_generated(const Kernel& kernel);

} // namespace hotpass
