#pragma once

#include "runtime/frame.h"

namespace hotpass::runtime {

/// Runs a convolution node on cuDNN or, if that is off or has no engine for it, on ATen.
void convolve(Frame& frame, const LibraryCall& call);

} // namespace hotpass::runtime
