#pragma once

#include "templates/gemm/configuration.h"
#include "templates/gemm/epilogue.h"

namespace hotpass::cuda::gemm {

/// The epilogue's buffers follow these. One that a GEMM does not have is absent.
enum GemmOperand : uint8_t {
  kA,
  kB,
  kBias,
  kEnds,
  kIndexOfA,
  kIndexOfB,
  kScaleOfA,
  kScaleOfB,
  kFirstBuffer
};
/// The epilogue's sizes follow these.
enum GemmScalar : uint8_t { kRows, kWidth, kTerms, kPartDistance, kMagnitude, kFirstSize };

std::shared_ptr<const Launcher> make_launcher(const Configuration& configuration,
                                              const EpilogueSource& epilogue, int multiprocessors);

} // namespace hotpass::cuda::gemm
