#pragma once

#include <cstdint>

namespace hotpass {

/// The positions of the arguments of `grouped_matmul`.
struct GroupedArgument {
  enum : uint8_t { a, b, ends, a_index, b_index, count };
};

} // namespace hotpass
