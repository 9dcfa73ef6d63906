#pragma once

#include "ir/graph.h"
#include "ir/target.h"

namespace hotpass {

/// Whether `node` is a grouped GEMM that our kernel for Hopper runs.
bool is_grouped_on_hopper(const Node& node, const Options& options);

/// Places the operands of each grouped GEMM, and hands those that our kernel cannot run to torch.
/// Our kernel takes over the gather that makes its rows:
///
///     %rows = gather(%tokens, %ids, [(i2), (i1)], [n])
///     %y = grouped_matmul(%rows, %weights, %ends, none, none)
///
/// becomes
///
///     %y = grouped_matmul(%tokens, %weights, %ends, %ids, none)
Graph lower_groups(const Graph& graph, const Options& options);

} // namespace hotpass
