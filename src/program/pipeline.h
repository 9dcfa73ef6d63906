#pragma once

#include "ir/graph.h"
#include "ir/target.h"

namespace hotpass {

/// Sees the graph after each pass.
using Observer = std::function<void(std::string_view pass, const Graph&)>;

/// Takes the front end's module to one graph of primitives and library nodes, ready to partition.
Graph optimize(const Module& module, const Options& options, const Observer& observe = {},
               std::string_view function = "main");

/// Turns off the optional pass or the `Optimization` that has this name. Throws if there is none.
void skip(Options& options, std::string_view name);

/// Runs one of the passes of `optimize`, by name.
Graph run_pass(std::string_view name, const Graph& graph, const Options& options);

} // namespace hotpass
