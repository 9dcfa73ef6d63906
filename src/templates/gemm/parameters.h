#pragma once

#include "cuda/arch/sources.h"

namespace hotpass::cuda {
#include "templates/gemm/parameters.cuh"
} // namespace hotpass::cuda
