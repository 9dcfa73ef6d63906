#pragma once

#include "ir/graph.h"

namespace hotpass {

/// The most bytes that the operands and results of a call in a CUDA graph may have. A larger call
/// keeps the GPU busy for longer than the host needs to make it, and a graph would hold on to the
/// call's own temporaries.
constexpr int64_t kMostCapturedCallBytes = int64_t{16} << 20;

/// Whether a CUDA graph may hold this call of an ATen operator: the operator only queues kernels,
/// all its tensors are on one GPU, and they are small. Its results are then copied to buffers of
/// the program, so that their addresses repeat.
bool is_capturable_call(const Node& node);

} // namespace hotpass
