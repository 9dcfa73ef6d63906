#pragma once

#include <span>

#include "ir/graph.h"

namespace hotpass {

/// As `HOTPASS_SKIP` spells it.
constexpr std::string_view kAccumulateGradients = "accumulate-gradients";

/// A weight that has a `.grad` already.
struct ExistingGradient {
  size_t position; ///< Among the results of backward.
  Type like;       ///< The weight's type.
};

/// Gives backward one more parameter for each of `existing`, to which it adds that result. It then
/// returns none in its place. A result that is not a plain tensor is returned as before.
Graph accumulate_gradients(const Graph& backward, std::span<const ExistingGradient> existing);

} // namespace hotpass
