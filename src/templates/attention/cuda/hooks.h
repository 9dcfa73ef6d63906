#pragma once

#include "templates/attention/cuda/passes.h"

namespace hotpass::cuda {

/// The hooks of one pass as CUDA C++. They read the addresses of the sums and of the captures, and
/// then `sizes`, from the words that follow the kernel's parameters.
struct HookSource {
  std::string text;
  Shape sizes;
  std::vector<int> aligned; ///< The captures that must start on a 16-byte boundary.
};

/// The `general` variant has 64-bit indices, and takes any alignment. Both have the same sizes.
HookSource print_hooks(const AttentionHooks& hooks, const AttentionPass& pass, bool general);

} // namespace hotpass::cuda
