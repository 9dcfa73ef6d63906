#pragma once

#include "passes/partition.h"
#include "runtime/memory.h"

namespace hotpass {

/// The memory that a training step may take on one device.
struct Budget {
  Device device;
  int64_t bytes = 0;
  SymbolValues sizes; ///< The largest that the step will be given.
};

struct Fit {
  Partition halves;
  int64_t peak = 0; ///< Planned. If it is above the budget, it is the least that was found.
};

/// Splits a joint graph so that its step fits the budget, and recomputes as little as that allows.
/// `missing` marks the tangents that are not expected to arrive.
Fit fit_budget(const Graph& joint, const Budget& budget, const std::vector<bool>& missing,
               const Options& options);

/// The memory of a step through `halves`. It generates no code.
MemoryPlan plan_step(const Partition& halves, const std::vector<bool>& missing,
                     const Options& options);

} // namespace hotpass
