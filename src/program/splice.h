#pragma once

#include "program/pipeline.h"

// A whole training step is a graph that calls both halves of a model's joint graph:
//
//     %loss, %token = call_forward("model", %w, %x) effect
//     %dw = call_backward("model", %token, %one)
//     copy_(%w, %w - %rate * %dw)
//
// The model is optimised and partitioned on its own, exactly as if autograd called it. Its halves
// then take the place of the two calls, so that the step is one program.
namespace hotpass {

/// Whether an optimised graph has such calls left.
bool calls_halves(const Graph& step);

/// Gives `step` with those calls replaced. What it does with a gradient moves up into backward, to
/// where that gradient is ready, if the gradient can then be freed or need not be read again.
///
/// The result must not be rebuilt by a `Builder`, which would merge what backward recomputes with
/// what forward has computed.
Graph splice(const Graph& step, const Module& module, const Options& options,
             const Observer& observe = {});

/// A copy of `graph` with only the nodes that it needs. Unlike `prune`, it merges none.
Graph without_dead_nodes(const Graph& graph);

} // namespace hotpass
