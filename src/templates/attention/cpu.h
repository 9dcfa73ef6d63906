#pragma once

#include "cpu/gemm.h"
#include "templates/attention/problem.h"

namespace hotpass::cpu {

/// Flash attention in float32, without dropout. It multiplies only the keys that a block of queries
/// may see. The results have the same bits for any number of threads.
void attend(const AttentionProblem& problem, int64_t head_size, AttentionBand band,
            bool is_backward, ParallelFor parallel_for);

} // namespace hotpass::cpu
