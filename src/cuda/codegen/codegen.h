#pragma once

#include "kernel/source.h"

namespace hotpass::cuda {

/// The largest `index_magnitude` for 32-bit arithmetic. It leaves room for a loop's last stride.
constexpr int64_t kLargestNarrowIndex = (int64_t{1} << 31) - (int64_t{1} << 26);

/// The types and functions that generated code uses. It needs `kAcross` and `kDown`.
std::string_view prelude();

/// CUDA C++ for a kernel. The usual variant has 32-bit indices and wide accesses. The `general` one
/// takes any size and any alignment, and the same grid.
KernelSource generate(const KernelSpec& spec, bool general);

} // namespace hotpass::cuda
