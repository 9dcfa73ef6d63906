#pragma once

#include "fusion/plan.h"
#include "templates/launcher.h"

namespace hotpass {

/// Generates the code of a plan's fused kernels, and each distinct one only once.
class FusedKernels {
public:
  FusedKernels(const Plan& plan, const Options& options) : plan_(plan), options_(options) {}

  Instance instantiate(const Statement& statement);

private:
  struct Generated {
    std::shared_ptr<const Routine> routine;
    std::shared_ptr<const Launcher> launcher;
    Shape scalars;
  };

  const Plan& plan_;
  const Options& options_;
  std::map<std::pair<int, std::string>, Generated> known_; ///< By device and code.
};

} // namespace hotpass
