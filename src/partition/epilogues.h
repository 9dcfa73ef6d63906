#pragma once

// What the epilogues of GEMMs change about the cost of saving a value, or of recomputing it.

#include "ir/graph.h"
#include "ir/target.h"
#include "passes/liveness.h"

namespace hotpass {

/// The results of GEMMs that forward need not write, since only pointwise work reads them and an
/// epilogue can do that.
PerValue<bool> find_unwritten_products(const Graph& joint, const NodeSet& forward,
                                       const Options& options);

/// The activations that backward can write again at almost no cost. In `gelu(x @ w) @ v`, the GEMM
/// by the transpose of `v` has an epilogue that reads `x @ w` for the derivative. If that GEMM has
/// many terms, it hides one more store.
PerValue<bool> find_rewritten_activations(const Graph& joint, const NodeSet& forward,
                                          const Options& options);

} // namespace hotpass
