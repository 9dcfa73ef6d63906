#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

namespace hotpass::cpu {

/// The gradient of a captured tensor, which all threads add to.
class SharedSums {
public:
  SharedSums(float* totals, int64_t count)
      : totals_(totals), precise_(count <= kMostPrecise ? count : 0) {}

  void add(const int64_t* positions, const float* terms, int64_t count) {
    const std::scoped_lock held(lock_);
    for (int64_t k = 0; k < count; ++k) {
      if (precise_.empty()) {
        totals_[positions[k]] += terms[k];
      } else {
        precise_[positions[k]] += terms[k];
      }
    }
  }

  void finish() {
    for (size_t k = 0; k < precise_.size(); ++k) totals_[k] += static_cast<float>(precise_[k]);
  }

private:
  /// Each element of a small tensor takes many terms, so those are summed in double precision.
  static constexpr int64_t kMostPrecise = int64_t{1} << 20;

  float* totals_;
  std::vector<double> precise_;
  std::mutex lock_;
};

} // namespace hotpass::cpu
