#pragma once

#include "kernel/lower.h"
#include "kernel/source.h"

namespace hotpass::cuda {

/// Declares the tuple of a scan (kernel/scan.h) as `struct Tuple<scan>`, with members m0, m1, ...
/// and the combiner as its function `of`.
void declare_tuple(CodeWriter& out, const LoweredKernel& kernel, Id scan);

} // namespace hotpass::cuda
