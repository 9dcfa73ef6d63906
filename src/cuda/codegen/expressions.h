#pragma once

#include "kernel/lower.h"

namespace hotpass::cuda {

/// The C++ type that holds a value of `dtype` in a register.
inline std::string register_type(DType dtype) { return to_string(widened(dtype)); }

std::string literal(Scalar number, DType dtype);

/// The type in the prelude that combines two values in a reduction by `math`.
const char* combiner(Math math);

/// C++ for a `math`, `quotient` or `remainder` operation. `input` is the dtype of its last operand.
std::string expression(const Operation& op, DType input,
                       const std::array<std::string, 3>& operands);

} // namespace hotpass::cuda
