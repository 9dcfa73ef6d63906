#pragma once

#include <string>

#include "cuda/driver/driver.h"
#include "ir/type.h"
#include "support/integers.h"

/// What the kernels that are written for Hopper (sm_90a) share.
namespace hotpass::cuda {

#include "cuda/arch/hopper_block.cuh"

/// The text that each starts with, for operands of f16 or bf16.
std::string hopper_source(DType element);

} // namespace hotpass::cuda
