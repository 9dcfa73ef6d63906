#pragma once

#include "cuda/arch/sources.h"

namespace hotpass::cuda {
#include "templates/grouped_gemm/parameters.cuh"
} // namespace hotpass::cuda
