#pragma once

#include "runtime/frame.h"

namespace hotpass::runtime {

/// Whether our float32 GEMM clearly beats ATen's on this processor, with as many threads as
/// torch has now. One race decides for all shapes, so that a new shape costs no stall.
bool is_own_gemm_faster(Frame& frame);

} // namespace hotpass::runtime
