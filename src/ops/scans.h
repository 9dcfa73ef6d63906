#pragma once

#include "ops/table.h"

namespace hotpass {

void add_scans(OperatorTable& table);

/// The front end's scan over the first axis of each operand. Its last argument is the combiner: a
/// function of torch operators, over slices.
constexpr std::string_view kAssociativeScan = "hotpass.associative_scan.default";

/// The scan that a call of `kAssociativeScan` stands for, given its combiner in primitives.
Results associative_scan(const Call& call, const Graph& combiner);

} // namespace hotpass
