#pragma once

#include "cpu/gemm.h"

namespace hotpass::selective_scan {

#define TASK_FUNCTION
#include "templates/selective_scan/problem.cuh"
#undef TASK_FUNCTION

/// As the host fills it in, for any dtypes.
using AnyProblem = Problem<void, void, void>;

void run_on_cpu(const AnyProblem& problem, bool is_backward, bool is_double, int64_t tasks,
                cpu::ParallelFor parallel_for);

} // namespace hotpass::selective_scan
