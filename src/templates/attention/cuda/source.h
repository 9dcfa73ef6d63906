#pragma once

#include "templates/attention/cuda/hooks.h"

namespace hotpass::cuda {

/// The main kernel of a pass, with the text of its hooks.
Routine attention_routine(const AttentionVariant& variant, const AttentionPass& pass,
                          const HookSource& hooks);

/// The kernels before and after the passes of backward.
Routine prepare_routine(const AttentionVariant& variant, bool has_wgmma);
Routine finish_routine(const AttentionVariant& variant, bool has_wgmma);

} // namespace hotpass::cuda
