#pragma once

#include <set>
#include <string>

#include "cuda/driver/driver.h"
#include "ir/type.h"
#include "support/integers.h"

/// What the kernel templates for tensor cores start with.
namespace hotpass::cuda {

/// The dtypes that `wgmma` reads its tiles as, if not as 16-bit elements.
struct Float8Factors {
  DType a, b;
};

#include "cuda/arch/blocks.cuh"

/// For any card from Ampere on: the prelude, and `mma.sync` on tiles of `element`, f16 or bf16.
std::string warp_source(DType element);

/// For Hopper (sm_90a): that, and TMA, and `wgmma` with results of each of these widths.
std::string hopper_source(DType element, const std::set<int>& widths,
                          std::optional<Float8Factors> float8 = {});

} // namespace hotpass::cuda
