#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace hotpass::cuda {

/// One of cuBLASLt's ways to multiply matrices.
using Algorithm = std::array<uint64_t, 8>;

/// The algorithms that have been chosen, for new shapes nearby to start with. Asking cuBLASLt takes
/// 0.2 ms for each shape, and loading a kernel that it names some milliseconds.
class AlgorithmCache {
public:
  struct Shape {
    std::vector<int64_t> family; ///< Equal for GEMMs that the same kernels can run.
    std::array<int64_t, 3> sizes;
  };

  /// Replaces an earlier offer for that shape. A family that is full forgets its oldest.
  void offer(const Shape& shape, const Algorithm& algorithm);
  /// Empty if no shape of the family is close.
  std::optional<Algorithm> nearest(const Shape& shape) const;

private:
  struct Entry {
    std::array<int64_t, 3> sizes;
    Algorithm algorithm;
  };

  std::map<std::vector<int64_t>, std::vector<Entry>> families_;
};

} // namespace hotpass::cuda
