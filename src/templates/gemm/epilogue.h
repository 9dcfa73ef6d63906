#pragma once

#include "ir/graph.h"
#include "kernel/kernel.h"

namespace hotpass::cuda::gemm {

bool accepts_epilogue(const Node& gemm, const Kernel& epilogue);

/// `struct Inputs` and `struct Epilogue`, made of the pieces in epilogue.cuh. They find the
/// addresses of `buffers` and then the `sizes` in the kernel's `words`.
struct EpilogueSource {
  std::string text;
  std::vector<int> buffers;
  Shape sizes;
  std::vector<size_t> aligned; ///< The places of the buffers that must start on 16 bytes.
};

/// The general variant takes positions beyond 32 bits.
EpilogueSource print_epilogue(const Kernel& epilogue, bool general);

} // namespace hotpass::cuda::gemm
