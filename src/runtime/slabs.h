#pragma once

#include <cstdlib>
#include <vector>

#include "runtime/libtorch/abi.h"

namespace hotpass::runtime {

/// A sanitizer only knows the bounds of allocations, and is run with this variable set.
inline bool may_share_allocations() {
  static const bool is_checked = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING") != nullptr;
  return !is_checked;
}

/// Small buffers of one run on one GPU, cut from a few allocations that last until the run ends. A
/// trip to torch's allocator costs about as much as a launch, and an optimizer needs thousands.
class Slabs {
public:
  Slabs() = default;
  ~Slabs() {
    for (void* slab : slabs_) cuda_abi().raw_delete(slab);
  }
  Slabs(const Slabs&) = delete;
  Slabs& operator=(const Slabs&) = delete;

  /// Null if the buffer should have an allocation of its own. `stream` is the current one.
  void* take(size_t bytes, Device device, void* stream) {
    if (bytes > kLargest || !may_share_allocations()) return nullptr;
    bytes = (bytes / kAlignment + 1) * kAlignment;
    if (bytes > room_ || device != device_ || stream != stream_) {
      void* slab = nullptr;
      if (cuda_abi().raw_alloc(kSlab, &slab) != 0) return nullptr;
      slabs_.push_back(slab);
      room_ = kSlab;
      device_ = device;
      stream_ = stream;
    }
    room_ -= bytes;
    return static_cast<char*>(slabs_.back()) + room_;
  }

private:
  static constexpr size_t kSlab = 256 << 10;
  static constexpr size_t kLargest = 8 << 10;
  static constexpr size_t kAlignment = 256;

  std::vector<void*> slabs_;
  size_t room_ = 0;
  Device device_;
  void* stream_ = nullptr;
};

} // namespace hotpass::runtime
