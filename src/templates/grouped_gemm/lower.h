#pragma once

#include "ir/graph.h"
#include "ir/target.h"

namespace hotpass {

/// How many groups our kernel for Hopper can share out.
constexpr int kMostHopperGroups = 1024;

/// Whether `node` is a grouped GEMM that this kernel runs.
bool is_grouped_on_hopper(const Node& node, const Options& options);

} // namespace hotpass
