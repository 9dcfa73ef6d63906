#pragma once

#include "fusion/plan.h"
#include "templates/template.h"

namespace hotpass {

/// A dense 16-bit matmul by cuBLASLt, as a part of a way.
Instance library_gemm(const Statement& matmul);

/// Runs whichever of the ways is fastest, each of which is a list of launches. They are timed once
/// for each class of sizes, when that first comes. The first way runs where nothing can be timed.
///
/// `matmul` is the node whose work they do.
Instance fastest_of(std::vector<std::vector<Instance>> ways, const Node& matmul);

} // namespace hotpass
