#pragma once

#include "cuda/codegen/codegen.h"

namespace hotpass::cuda {

/// A string literal. Characters that would need an escape are replaced.
std::string quoted(std::string_view text);

/// Declares `kAcross`, `kDown`, `kUnroll` and `kLanes`.
void declare_tiling(CodeWriter& out, const Tiling& tiling);

/// Writes the prelude and opens the kernel's function. Its buffers are then p0, p1, ... and its
/// `sizes` size parameters s0, s1, ...
void open_kernel(CodeWriter& out, const KernelSpec& spec, size_t sizes, Variant variant);

} // namespace hotpass::cuda
