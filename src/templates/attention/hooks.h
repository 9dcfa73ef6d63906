#pragma once

#include "kernel/kernel.h"
#include "templates/template.h"

namespace hotpass {

/// The regions of an attention node as kernel IR, with queries for rows and keys for columns. A
/// load names one of `captures` by its position, and the stores, which come last, give the results.
///
/// An index that is out of range is replaced by zero. It is an error only in forward, and not for a
/// score that is masked, which a hook gets as minus infinity.
struct AttentionHooks {
  enum Input : uint8_t { batch, head, score, gradient };

  explicit AttentionHooks(const ClaimedNode& claimed);

  std::optional<Kernel> mask_mod, score_mod;
  /// Gives the gradient of the dot product, and then a term and its position for each sum.
  std::optional<Kernel> score_mod_backward;
  std::vector<Place> captures; ///< The hooks' positions count from each one's first element.
  Shape sums;                  ///< How many elements each gradient of a captured tensor has.
};

} // namespace hotpass
