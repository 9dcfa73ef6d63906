#pragma once

#include "ir/graph.h"
#include "ir/target.h"

// The passes over a whole graph. Each gives a new graph and leaves its argument alone.
// pipeline.cpp has their order.
namespace hotpass {

/// Gives a function with each `call_forward` and `call_backward` replaced by that part of its
/// callee, so that proofs and fusion see across the layers that were traced apart.
Graph inline_calls(const Module& module, std::string_view name = "main");
/// What a pair of calls becomes instead if its forward is marked `effect`. See program/splice.h.
constexpr std::string_view kForwardHalf = "function.forward", kBackwardHalf = "function.backward";

/// Rewrites torch operators over primitives. One that has no rule, or whose rule refuses, stays a
/// call, and gets its operands with eager's strides. Results get eager's strides and aliasing.
Graph decompose(const Graph& graph, const Options& options);

/// Drops the nodes that nothing needs, and simplifies the rest.
Graph prune(const Graph& graph);

/// Drops the work on gradients that autograd did not supply: `absent` nodes, and the tangents for
/// which `missing` is true. Zeros would not do: they cost time, and times infinity they are NaN.
/// A gradient that only those reach becomes none.
Graph drop_absent(const Graph& graph, const std::vector<bool>& missing = {});

/// Generates the depthwise convolutions that have a few taps along one axis, on a GPU.
Graph inline_convolutions(const Graph& graph, const Options& options);

/// Transposes the images that meet a channels-last convolution's, where they enter the graph.
Graph choose_layouts(const Graph& graph);

/// Makes GEMMs of convolutions whose windows do not overlap: 16-bit on a GPU, and f32 on a CPU.
Graph convolutions_to_matmuls(const Graph& graph, const Options& options);

/// Places the operands of the other convolutions, and hands each to cuDNN or to ATen.
Graph lower_convolutions(const Graph& graph, const Options& options);

/// Orders the rows that a GPU adds into a large table by their destination.
Graph sort_scatters(const Graph& graph, const Options& options);

/// Spreads the many rows that a GPU adds into a small table over copies of it.
Graph privatize_scatters(const Graph& graph, const Options& options);

/// Merges the matmuls that multiply one input by several weights, where the weights are cast
/// anyway or are small. Their input and weight gradients become one matmul each too.
Graph merge_matmuls(const Graph& graph);

/// Writes a scatter of one element into each row of a constant as a selection, which fuses.
Graph scatters_to_selects(const Graph& graph);

/// Leaves the rows whose label is ignored out of the matmuls that a loss's gradient goes into, and
/// out of forward too if the logits do not leave the graph.
Graph skip_ignored_rows(const Graph& graph);
/// The calls that start, and wait for, the asynchronous copy of their number to the host.
constexpr std::string_view kPost = "runtime.post", kCollect = "runtime.collect";

/// Computes logits that do not leave the graph a few rows at a time, so that neither they nor
/// their gradient are ever held whole.
Graph chunk_logits(const Graph& graph);

/// Runs in bfloat16, on a GPU, the thin float32 matmuls whose large side is a bfloat16 activation.
Graph narrow_matmuls(const Graph& graph, const Options& options);

/// Lets a weight gradient under autocast leave its GEMM in f32, with no cast after it.
Graph widen_matmuls(const Graph& graph);

/// With `Options::float8`, runs the hidden linear layers that gain by it in float8.
Graph quantize_matmuls(const Graph& graph, const Options& options);

/// Pads the odd sizes of large 16-bit GEMMs with zeros. For an odd vocabulary, say, cuBLAS would
/// otherwise take a kernel that is several times slower; aligned strides alone do not avoid that.
Graph pad_matmuls(const Graph& graph);

/// Where a few rows are added into a large table of zeros, as in an embedding's gradient, adds them
/// up in a buffer of their own size. The table is then never filled, updated and read again.
Graph compact_scatters(const Graph& graph);

/// Cuts the axis of a long scan into parts that a GPU can walk at once.
Graph split_scans(const Graph& graph, const Options& options);

/// Gives each operand of a library node a place in memory that the library accepts, with no copy
/// where strides can express it.
Graph place_operands(const Graph& graph);

/// Moves each `buffer` and `output` up to the value that it holds, and has that value's other
/// users read it, so that backward does not save one value twice.
Graph share_buffers(const Graph& graph);

/// Has our attention kernels write the gradients of queries, keys and values straight into the
/// buffer that holds the three side by side.
Graph join_gradients(const Graph& graph);

} // namespace hotpass
