#pragma once

#include <string>

#include "cuda/blas.h"

/// What the kernels that are written for Hopper (sm_90a) share.
namespace hotpass::cuda {

#include "cuda/hopper_block.cuh"

/// The text that each starts with, for products of f16 or bf16.
std::string hopper_source(Element element);

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

} // namespace hotpass::cuda
