#pragma once

#include "kernel/kernel.h"

namespace hotpass::cuda {

/// Why the grouped GEMM cannot run `epilogue`, or "" if it can.
std::string_view epilogue_refusal(const Kernel& epilogue, Device device);

/// Its `struct Epilogue`, from the pieces in epilogue.cuh. That has an access for each load and
/// each store, in their order.
std::string epilogue_source(const Kernel& epilogue);

} // namespace hotpass::cuda
