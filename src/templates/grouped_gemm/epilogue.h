#pragma once

#include "kernel/kernel.h"

namespace hotpass::cuda {

/// The `Epilogue` of a grouped GEMM, as CUDA C++. It has an access for each load and each store,
/// in their order.
std::string epilogue_source(const Kernel& epilogue);

} // namespace hotpass::cuda
