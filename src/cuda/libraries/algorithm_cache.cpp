#include "cuda/libraries/algorithm_cache.h"

#include <algorithm>

namespace hotpass::cuda {
namespace {

constexpr size_t kMostInFamily = 512;
/// For the product of the ratios between the sizes of two shapes.
constexpr double kFarthestShape = 1.3;

} // namespace

void AlgorithmCache::offer(const Shape& shape, const Algorithm& algorithm) {
  std::vector<Entry>& known = families_[shape.family];
  std::erase_if(known, [&](const Entry& entry) { return entry.sizes == shape.sizes; });
  if (known.size() == kMostInFamily) known.erase(known.begin());
  known.push_back({shape.sizes, algorithm});
}

std::optional<Algorithm> AlgorithmCache::nearest(const Shape& shape) const {
  const auto family = families_.find(shape.family);
  if (family == families_.end()) return std::nullopt;
  const auto distance = [&](const Entry& entry) {
    double ratio = 1;
    for (size_t axis = 0; axis < shape.sizes.size(); ++axis) {
      const auto [least, most] = std::minmax(entry.sizes[axis], shape.sizes[axis]);
      ratio *= static_cast<double>(most) / static_cast<double>(least);
    }
    return ratio;
  };
  const Entry& best = *std::ranges::min_element(family->second, {}, distance);
  return distance(best) <= kFarthestShape ? std::optional(best.algorithm) : std::nullopt;
}

} // namespace hotpass::cuda
