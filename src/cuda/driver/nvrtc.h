#pragma once

#include <memory>
#include <string>
#include <vector>

namespace hotpass::cuda {

/// NVIDIA's run-time compiler. It needs no GPU, and may be called from many threads at once.
class Nvrtc {
public:
  explicit Nvrtc(const std::string& library_path);

  /// Such as "13.0".
  std::string version() const;

  /// The compute capabilities that it compiles for, in ascending order: 90 stands for 9.0.
  std::vector<int> architectures() const;

  /// Compiles C++17 to a cubin for a real architecture ("sm_90", "sm_90a"), or to PTX for a virtual
  /// one ("compute_61"). A failure carries the compiler's log.
  std::string compile(const std::string& source, const std::string& architecture,
                      const std::vector<std::string>& options = {}) const;

private:
  struct Api;
  std::shared_ptr<const Api> api_;
};

} // namespace hotpass::cuda
