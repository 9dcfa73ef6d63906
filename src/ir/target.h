#pragma once

#include <map>
#include <set>

#include "ir/type.h"

namespace hotpass {

/// What the compiler knows of one device.
struct Target {
  /// Whether its kernels are CUDA. Tests set this for the CPU, and run them on emulated warps.
  bool cuda = false;
  int capability = 0;    ///< Of a GPU: 90 for sm_90.
  int processors = 1;    ///< Multiprocessors of a GPU, or threads of a CPU.
  int vector_bytes = 16; ///< Of a CPU's registers.
};

struct Options {
  std::map<int, Target> targets; ///< By `Device::cuda`.
  bool deterministic = false;    ///< No sum may depend on the order in which threads run.
  bool verify = false;           ///< Verify the graph after each pass.
  std::set<std::string, std::less<>> skipped; ///< The names of optimisations to leave out.

  const Target& target(Device device) const {
    auto found = targets.find(device.cuda);
    HOTPASS_CHECK(found != targets.end(), "there is no device ", device);
    return found->second;
  }
};

} // namespace hotpass
