#pragma once

#include "ops/call.h"

namespace hotpass {

/// Whether a matrix of this type goes through tensor cores, whose fast kernels need each row to
/// start on a 16-byte boundary.
inline bool wants_aligned_rows(const Type& type) {
  return type.device.is_cuda() && is_half(type.dtype);
}

/// `type` laid out in `order`, with each run along the innermost axis padded to 16 bytes.
Type padded(Type type, const Order& order);

/// `x` with zeros after its last elements along each axis, up to `sizes`.
Tensor zero_extended(Tensor x, const Shape& sizes);

/// `a @ b + bias` in `dtype`. `bias` is a row, a matrix like the result, or null.
Tensor matmul(Tensor a, Tensor b, Tensor bias, DType dtype);

} // namespace hotpass
