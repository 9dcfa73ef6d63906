#pragma once

#include "passes/loss_head.h"

namespace hotpass {

/// A condition with one value for each row of a head, such as `label == -100`.
struct RowMask {
  Value* condition;
  RowLayout layout;
  bool is_masked_if; ///< The condition's value in the rows that make no difference.
};

/// A mask whose rows need not be computed: `where` hides their statistics from the rest of the
/// graph, and they add only zeros to the other results.
std::optional<RowMask> find_row_mask(const LossHead& head);

} // namespace hotpass
