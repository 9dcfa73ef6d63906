#pragma once

#include <cstdint>

namespace hotpass {

/// What a GPU kernel assumes of its operands. Each launch takes the first variant that fits them.
enum class Variant : uint8_t {
  usual,   ///< Positions have 32 bits, and buffers start on a 16-byte boundary.
  large,   ///< Only that alignment.
  general, ///< Nothing.
};

} // namespace hotpass
