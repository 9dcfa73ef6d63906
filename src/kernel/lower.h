#pragma once

#include "kernel/kernel.h"

namespace hotpass {

/// Where the lanes of a load or a store are. Unless it is `scattered`, the position operand is that
/// of the first lane.
enum class Access : uint8_t {
  uniform,    ///< All at one position.
  scattered,  ///< Each at a position of its own.
  contiguous, ///< Side by side.
  aligned,    ///< Side by side, from a multiple of their number or of 16 bytes.
};

/// An instruction, and what its value varies with.
struct Operation : Instruction {
  bool by_row = false;
  bool by_column = false;
  bool by_lane = false;
  Access access = Access::uniform;

  bool has_adjacent_lanes() const {
    return access == Access::contiguous || access == Access::aligned;
  }
};

/// A kernel for vectors of `lanes` columns, with its index expressions turned into arithmetic.
/// That is shared and hoisted like any other, so a back end only prints.
struct LoweredKernel {
  std::vector<Operation> code;
  int lanes = 1;
  DType index_type = DType::i64;
  Id rows = kNone;
  Id columns = kNone;
  bool has_tail = false; ///< Whether a row's last chunk may be short.
  Shape sizes;           ///< The values of the size parameters.
};

LoweredKernel lower(const Kernel& kernel, int lanes, DType index_type);

/// A bound on every integer that the kernel's index arithmetic makes.
Expr index_magnitude(const Kernel& kernel);

} // namespace hotpass
