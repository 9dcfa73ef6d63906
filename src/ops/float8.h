#pragma once

#include "ops/call.h"

namespace hotpass {

/// `(a @ b) * a_scale * b_scale + bias` in `dtype`, for float8 factors and 0-d scales. `bias` is as
/// for `matmul`. With `fast_accumulation`, Hopper keeps the whole sum in its tensor cores, which
/// have fewer bits than an f32.
Tensor scaled_matmul(Tensor a, Tensor b, Tensor bias, Tensor a_scale, Tensor b_scale, DType dtype,
                     bool fast_accumulation);

/// Refuses a call that takes or gives float8, unless it only moves, converts or multiplies it.
/// Torch has few other kernels for these dtypes, and raises the right error for the rest.
void refuse_float8_arithmetic(const Call& call);

/// `x.to(dtype)`, with the overflow of the release of torch that is running.
Tensor convert_as_torch(Tensor x, DType dtype, const Options& options);

} // namespace hotpass
