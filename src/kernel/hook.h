#pragma once

// A hook is kernel IR that a kernel template runs inside its own main loop. Its `input`
// instructions stand for values that the template has in registers.
//
// An epilogue is the hook that takes a GEMM's result. Its rows are the result's. Its columns are
// too, or else half of them: the result's columns then form two parts that alternate at a fixed
// distance, so that a gate meets its value or RoPE's pairs meet. Input k is the element of part k.
//
// An epilogue sees one strip of the result at a time, and its reductions cover only that strip.

#include "kernel/kernel.h"

namespace hotpass {

constexpr int kStripRows = 16, kStripColumns = 64;

/// Where column `column` of one of `parts` parts is, if they take `distance` columns each in turn.
inline Expr column_among(int parts, Expr distance, int part, Expr column) {
  return (column / distance * parts + part) * distance + column % distance;
}

} // namespace hotpass
