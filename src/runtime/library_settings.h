#pragma once

#include <cstdint>

namespace hotpass::runtime {

/// What the user has set in `torch.backends`. `_runtime/libraries.py` packs it into these bits.
struct LibrarySettings {
  int64_t bits = 0;

  bool uses_cudnn() const { return (bits & 1) != 0; }
  bool convolves_in_tf32() const { return (bits & 2) != 0; }
  bool convolves_deterministically() const { return (bits & 4) != 0; }
  bool multiplies_in_tf32() const { return (bits & 8) != 0; }
  /// Whether float32 GEMMs have a precision that only ATen knows.
  bool multiplies_otherwise() const { return (bits & 16) != 0; }
  /// How many of cuDNN's engines to time for a new shape.
  int timed_engines() const { return static_cast<int>(bits >> 5); }
};

} // namespace hotpass::runtime
