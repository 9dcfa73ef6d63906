#include "program/pipeline.h"

#include "ir/convolution.h"
#include "ir/verify.h"
#include "passes/accumulate_gradients.h"
#include "passes/liveness.h"
#include "passes/passes.h"
#include "program/speculation.h"
#include "templates/template.h"

namespace hotpass {
namespace {

struct Pass {
  std::string_view name;
  Graph (*run)(const Graph&, const Options&);
  /// The pass would only copy a graph that has no such node, so it is skipped then.
  bool (*looks_for)(const Node&);
  bool is_needed = false; ///< The graph cannot run without it.
};

bool any_node(const Node&) { return true; }
template <Op kOp> bool only(const Node& node) { return node.op == kOp; }
bool gradient_nodes(const Node& node) {
  return node.marks.backward || node.op == Op::absent || node.op == Op::either;
}
bool convolutions(const Node& node) { return is_convolution(node.op); }
/// Work for a template, a library or torch. The halves of a model that a whole step calls have been
/// through the passes already.
bool calls(const Node& node) {
  return refers_to_operands(node.op) && node.op != Op::finish && node.name != kForwardHalf &&
         node.name != kBackwardHalf;
}

template <Graph (*run)(const Graph&)> Graph plain(const Graph& graph, const Options&) {
  return run(graph);
}

/// Stands for the `lower` of each kernel template.
constexpr std::string_view kTemplatePasses = "templates";

constexpr Pass kPasses[] = {
    {"decompose", decompose, any_node, true},
    {"drop-absent", [](const Graph& graph, const Options&) { return drop_absent(graph); },
     gradient_nodes, true},
    {"inline-convolutions", inline_convolutions, convolutions},
    {"choose-layouts", plain<choose_layouts>, convolutions},
    {"convolutions-to-matmuls", convolutions_to_matmuls, convolutions},
    {"lower-convolutions", lower_convolutions, convolutions, true},
    // Before merging, which would give several layers one scale, or join one to a router.
    {"quantize-matmuls", quantize_matmuls, calls, true},
    {kTemplatePasses, nullptr, nullptr},
    {"merge-matmuls", plain<merge_matmuls>, calls},
    {"narrow-matmuls", narrow_matmuls, calls},
    {"widen-matmuls", plain<widen_matmuls>, calls},
    {"pad-matmuls", plain<pad_matmuls>, calls},
    {"scatters-to-selects", plain<scatters_to_selects>, only<Op::scatter>},
    {"skip-ignored-rows", plain<skip_ignored_rows>, calls},
    {"chunk-logits", plain<chunk_logits>, calls},
    {"compact-scatters", plain<compact_scatters>, only<Op::scatter>},
    {"sort-scatters", sort_scatters, only<Op::scatter>},
    {"privatize-scatters", privatize_scatters, only<Op::scatter>},
    {"split-scans", split_scans, only<Op::scan>},
    // After all that looks through views for patterns.
    {"place-operands", plain<place_operands>, calls, true},
    {"share-buffers", plain<share_buffers>, any_node, true},
    {"join-gradients", plain<join_gradients>, only<Op::attention_backward>},
};

std::vector<Pass> all_passes() {
  std::vector<Pass> passes;
  for (const Pass& pass : kPasses) {
    if (pass.name != kTemplatePasses) {
      passes.push_back(pass);
      continue;
    }
    for (const KernelTemplate* each : kernel_templates())
      passes.push_back({each->pass_name, each->lower, calls, true});
  }
  return passes;
}

/// As `HOTPASS_SKIP` spells them.
constexpr std::pair<std::string_view, Optimization> kOptimizations[] = {
    {"find-attention", Optimization::written_attention},
    {"attention-libraries", Optimization::attention_libraries},
    {"batch", Optimization::horizontal_fusion},
    {"batch-layers", Optimization::cross_layer_fusion},
    {"replay", Optimization::cuda_graphs},
    {"reserve", Optimization::reservations},
    {"hopper-groups", Optimization::grouped_gemm_kernel},
    {"hopper-gemm", Optimization::dense_gemm_kernel},
    {"gemm-library", Optimization::gemm_library},
};

/// A pass may leave dead nodes behind, and the next one counts users.
Graph run(const Pass& pass, const Graph& graph, const Options& options) {
  Graph result = pass.run(graph, options);
  if (live_nodes(result).size() < result.nodes().size()) result = prune(result);
  if (options.verify) {
    try {
      verify(result);
    } catch (const Error& error) {
      fail<InternalError>("after ", pass.name, ": ", error.what());
    }
  }
  return result;
}

} // namespace

Graph optimize(const Module& module, const Options& options, const Observer& observe,
               std::string_view function) {
  Graph graph = inline_calls(module, function);
  for (const Pass& pass : all_passes()) {
    if (options.skipped_passes.contains(pass.name)) continue;
    if (std::ranges::any_of(graph.nodes(), [&](const auto& node) { return pass.looks_for(*node); }))
      graph = run(pass, graph, options);
    if (observe) observe(pass.name, graph);
  }
  return graph;
}

void skip(Options& options, std::string_view name) {
  std::vector<std::string_view> known;
  for (const Pass& pass : all_passes()) {
    if (!pass.is_needed) known.push_back(pass.name);
  }
  known.insert(known.end(), {kAccumulateGradients, kSpeculation});
  if (std::ranges::count(known, name) != 0) return void(options.skipped_passes.emplace(name));
  for (auto [spelling, optimization] : kOptimizations) {
    if (spelling == name) return void(options.skipped.insert(optimization));
    known.push_back(spelling);
  }
  fail("'", name, "' is not an optimisation that can be skipped; those are ", join(known));
}

Graph run_pass(std::string_view name, const Graph& graph, const Options& options) {
  for (const Pass& pass : all_passes()) {
    if (pass.name != name) continue;
    // Text does not give the `source_strides` of primitives, from which passes choose layouts. A
    // builder does.
    return pass.run == decompose ? run(pass, graph, options) : run(pass, prune(graph), options);
  }
  fail("there is no pass '", name, "'; the passes are ",
       join(all_passes(), ", ", [](const Pass& pass) { return pass.name; }));
}

} // namespace hotpass
