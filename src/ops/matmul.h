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

/// `a @ b + bias` in `dtype`. `bias` is a row, a matrix like the result, or null.
Tensor matmul(Tensor a, Tensor b, Tensor bias, DType dtype);

struct AttentionInputs {
  Tensor q, k, v; ///< [batch, head, position, feature].
  Tensor mask;    ///< Or null.
  double dropout;
  bool causal;
  double scale;
};
/// Gives the output and the log-sum-exp of each row.
Node& attention(Decomposer& out, const AttentionInputs& inputs, bool in_backward = false);
/// Gives the gradients for q, k and v.
Node& attention_backward(Builder& out, Node& forward, Tensor gradient);

} // namespace hotpass
