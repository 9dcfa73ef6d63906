#pragma once

#include "cpu/llvm.h"

namespace hotpass::cpu {

/// `math` of operands that all have the same number of lanes. `dtype` is the result's.
Register apply(Function& f, Math math, DType dtype, const std::vector<Register>& operands);

/// The integer dtype that a bool or a 16-bit float is in memory; any other is itself.
DType memory_type(DType dtype);
Register from_memory(Function& f, const Register& bits, DType dtype);
/// Rounds an f32, if `dtype` is a 16-bit float.
Register to_memory(Function& f, const Register& value, DType dtype);

/// A vector form of an f32 library function, if there is one, good to a few units in the last
/// place.
std::optional<Register> vector_function(Function& f, Math math, const Register& x);
/// Calls the C library for each lane.
Register scalar_function(Function& f, std::string_view name, const std::vector<Register>& operands);

/// The same numbers as `uniform` in cuda/codegen/prelude.cuh.
Register uniform(Function& f, const Register& seed, const Register& counter, const Register& word);

} // namespace hotpass::cpu
