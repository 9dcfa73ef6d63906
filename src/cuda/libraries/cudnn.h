#pragma once

#include <array>
#include <numeric>
#include <span>

#include "cuda/driver/driver.h"
#include "ir/type.h"
#include "support/choice.h"

namespace hotpass::cuda {

/// What the user has set in `torch.backends.cudnn`.
struct CudnnSettings {
  bool allows_tf32 = false;
  bool is_deterministic = false;
  int timed_engines = 0; ///< How many to time for a new shape. With 0 the heuristic decides.
};

/// One of the three derivatives of a convolution (ir/convolution.h). All three tensors are
/// dense and channels-last, and no size is 0. The groups follow from the channels.
struct ConvolutionProblem {
  enum Role : uint8_t { input, weight, output };
  Role result; ///< The one that is written.
  DType dtype;
  std::array<void*, 3> data;
  std::array<std::span<const int64_t>, 3> sizes;
  std::vector<int64_t> stride, padding, dilation;
  CudnnSettings settings;
};

inline int64_t elements_in(std::span<const int64_t> sizes) {
  return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

/// Gives memory of at least this size, which is valid until it is called again.
using Workspace = std::function<void*(size_t bytes)>;

/// Queues the convolution through cuDNN on `device`, which must be current. Returns false if cuDNN
/// is missing, or has no engine for it.
bool convolve(const ConvolutionProblem& problem, int device, Stream stream,
              const Workspace& workspace, const Choose& choose);

} // namespace hotpass::cuda
