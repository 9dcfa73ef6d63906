#pragma once

#include "program/compilation.h"
#include "sharding/schedule.h"

namespace hotpass::sharding {

/// How a graph that takes sharded weights is called.
struct Usage {
  std::vector<int> input_units;    ///< For each parameter of forward, or -1.
  std::vector<int> gradient_units; ///< For each result of backward, or -1.
  Device device;
  SymbolValues sizes; ///< The largest that it will be given.
};

struct CompiledPasses {
  const Program& forward;
  const Program* backward; ///< Null if there is none.
  size_t saved_tensors;
  size_t saved_sizes;
};

/// When its two programs use each unit, and what else they hold on the device.
std::pair<Pass, Pass> describe(const CompiledPasses& passes, const Usage& usage);

/// Recomputes as few activations as let the schedule overlap its collectives within `budget`, or,
/// failing that, fit it at all. The passes of `request` are replaced by the graph's.
void fit(Compilation& compilation, const Usage& usage, Request request, int64_t budget);

} // namespace hotpass::sharding
