#pragma once

#include <cstdint>

namespace hotpass {

/// How many parts of `size` cover `count`.
constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

} // namespace hotpass
