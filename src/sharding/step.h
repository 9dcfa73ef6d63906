#pragma once

#include "sharding/schedule.h"

namespace hotpass::sharding {

/// A compiled graph that takes sharded weights.
struct CompiledStep {
  const Program& forward;
  const Program* backward; ///< Null if there is none.
  size_t saved_tensors;
  size_t saved_sizes;
  std::vector<int> input_units;    ///< For each parameter of forward, or -1.
  std::vector<int> gradient_units; ///< For each result of backward, or -1.
};

/// When its two programs use each unit, and what else they hold on `device` at
/// these sizes.
std::pair<Pass, Pass> describe(const CompiledStep& step, Device device, const SymbolValues& sizes);

} // namespace hotpass::sharding
