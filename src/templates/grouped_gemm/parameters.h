#pragma once

#include "cuda/arch/hopper.h"

namespace hotpass::cuda {
#include "templates/grouped_gemm/parameters.cuh"
} // namespace hotpass::cuda
