#pragma once

#include <cstdint>

namespace hotpass {

/// The positions of the arguments of `scaled_matmul`. The first three are those of `matmul`.
struct ScaledArgument {
  enum : uint8_t { a, b, bias, a_scale, b_scale, fast_accumulation, count };
};

/// Float8 tensor cores take the inner axis, and the columns of the result, in multiples of this.
constexpr int64_t kFloat8Multiple = 16;

} // namespace hotpass
