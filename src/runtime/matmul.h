#pragma once

#include "cuda/libraries/cublaslt.h"
#include "runtime/frame.h"

namespace hotpass::runtime {

/// Runs a `matmul`, a `scaled_matmul` or a `grouped_matmul` on the fastest library that takes it.
/// With `Tuning::never`, no timing has a say in that.
void multiply(Frame& frame, const LibraryCall& call, cuda::Tuning tuning);

} // namespace hotpass::runtime
