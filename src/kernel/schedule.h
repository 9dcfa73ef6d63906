#pragma once

#include "kernel/lower.h"

namespace hotpass {

/// The loops of a kernel:
///
///     for each row:
///       for each phase:
///         run `setup`; run `sweep` for each chunk; finish the row reductions in `sweep`
///     for each chunk: run `epilogue`
///
/// A phase ends where a value needs a row reduction's result. The epilogue has what needs the
/// column reductions. Each list is in a valid order, and leaves constants out.
struct Schedule {
  struct Phase {
    std::vector<Id> setup, sweep;
  };
  std::vector<Phase> phases;
  std::vector<Id> epilogue;
};

/// If `keeps_values`, what one sweep computes is still there in the next. Else it is computed
/// again.
Schedule make_schedule(const LoweredKernel& kernel, bool keeps_values);

} // namespace hotpass
