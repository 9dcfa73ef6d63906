#pragma once

#include "partition/partition.h"
#include "program/program.h"

namespace hotpass {

/// Decides which saved tensors the core may keep for backward, without showing them to autograd.
///
/// Making a tensor, handing it to Python and freeing it costs the host more than a short kernel
/// does. So a buffer that only kernels and libraries use is kept as bare memory, and an input as it
/// came. What may share memory with an output stays with autograd, which notices writes into it.
void plan_keeping(Program& forward, const Partition& halves);

/// Marks the saved tensors whose memory is free once backward has used them: those that are neither
/// inputs nor outputs of forward.
void mark_freed_inputs(Program& backward, const Partition& halves);

} // namespace hotpass
