#pragma once

#include "ir/target.h"
#include "kernel/kernel.h"

// Rewrites of one kernel that keep what it computes.
namespace hotpass {

/// Folds a kernel of one long row at the width that its positions divide by, so that the divisions
/// happen once a row and vectors no longer straddle rows.
Kernel choose_width(const Kernel& kernel);

/// Where a row is a concatenation of a few equal pieces, handles one element of each at once. The
/// selections vanish, and what the pieces share is read and computed once.
Kernel overlap_pieces(const Kernel& kernel);

/// Where neighbouring pixels read mostly the same memory, as in the gradient of a strided window,
/// handles two or four rows at once. They share loads, and conditions on a pixel's parity vanish.
Kernel pair_rows(const Kernel& kernel, const Target& target, int most_rows = 4);

/// Finds a softmax's maximum and its sum in one walk along the row, not two.
Kernel merge_softmax_walks(const Kernel& kernel);

/// A kernel whose reductions are shared among `parts` workers, and one that adds up their results.
struct SplitKernel {
  Kernel partial, total;
};

/// Splits the reductions of the given code. `new_buffer(dtype, elements)` gives room for the parts.
SplitKernel split_reductions(const Kernel& kernel, Code reduction, Expr parts,
                             const std::function<int(DType, Expr)>& new_buffer);

} // namespace hotpass
