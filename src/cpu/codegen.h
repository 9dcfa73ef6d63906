#pragma once

#include "kernel/source.h"

namespace hotpass::cpu {

/// Runs block (x, y) of a grid. Returns 0, or the number of a failure.
using Entry = int32_t (*)(void* const* buffers, const int64_t* sizes, int64_t x, int64_t y,
                          int64_t grid_across, int64_t grid_down);

/// LLVM IR that defines an `Entry`. It is already vectorised and hoisted, so the only pass that it
/// needs is the one that turns stack slots into registers.
KernelSource generate(const KernelSpec& spec);

} // namespace hotpass::cpu
