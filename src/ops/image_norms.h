#pragma once

#include "ops/call.h"

namespace hotpass {

/// The call that gave argument `k`, if it is a group norm or a batch norm that may be training.
std::optional<Call> norm_behind(const Call& c, size_t k);

} // namespace hotpass
