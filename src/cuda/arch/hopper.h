#pragma once

#include <string>

#include "cuda/libraries/cublaslt.h"
#include "support/integers.h"

/// What the kernels that are written for Hopper (sm_90a) share.
namespace hotpass::cuda {

#include "cuda/arch/hopper_block.cuh"

/// The text that each starts with, for products of f16 or bf16.
std::string hopper_source(Element element);

} // namespace hotpass::cuda
