#pragma once

// A hook is kernel IR that a kernel template runs inside its own main loop. Its `input`
// instructions stand for values that the template has in registers.
//
// An epilogue is the hook that takes a GEMM's result. Its rows are the result's. Its columns are
// too, or else one of two equal parts of them, so that a gate meets its value; input k is then the
// element of part k. It may sum its row, one tile at a time, into one place for each tile.

#include "kernel/kernel.h"
#include "kernel/place.h"

namespace hotpass {

/// What a load or a store of a hook reaches, as a matrix with the hook's rows and columns. Nothing
/// if strides cannot express its positions.
std::optional<Place> strided_place(const Kernel& hook, const Instruction& access, Device device);

} // namespace hotpass
