#pragma once

#include <deque>
#include <functional>

#include "cpu/gemm.h"
#include "templates/attention/cpu/sums.h"
#include "templates/attention/cpu/tile_hooks.h"

namespace hotpass::cpu {

/// Each runs its hook on the tiles that `TileHook::run` takes. Empty if there is no such hook.
struct BoundHooks {
  using Hook = std::function<void(const TileExtent&, std::span<void* const>)>;
  Hook mask_mod, score_mod, score_mod_backward;
  std::deque<SharedSums>& sums; ///< What the terms of `score_mod_backward` go to.
};

/// Flash attention in float32. It multiplies only the keys that a block of queries
/// may see. The results have the same bits for any number of threads, but for the gradients of
/// captured tensors.
void attend(const AttentionProblem& problem, const BoundHooks& hooks, bool is_backward,
            ParallelFor parallel_for);

} // namespace hotpass::cpu
