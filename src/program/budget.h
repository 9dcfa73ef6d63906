#pragma once

#include <functional>

#include "partition/partition.h"
#include "program/memory.h"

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

/// The planned peak of a step through these halves.
using PeakOf = std::function<int64_t(const Partition&)>;

/// Splits a joint graph so that its step fits in `bytes`, and recomputes as little as that allows.
Fit fit_budget(const Graph& joint, const Options& options, int64_t bytes, const PeakOf& peak_of);

/// The memory of a step through `halves`. It generates no code.
MemoryPlan plan_step(const Partition& halves, const std::vector<bool>& missing,
                     const Options& options);

} // namespace hotpass
