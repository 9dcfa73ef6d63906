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
  bool is_needed = false; ///< The graph cannot run without it.
  /// If set, the pass looks for such a node, and would only copy a graph that has none.
  bool (*looks_for)(Op) = nullptr;
};

template <Graph (*run)(const Graph&)> Graph plain(const Graph& graph, const Options&) {
  return run(graph);
}

/// Stands for the `lower` of each kernel template.
constexpr std::string_view kTemplatePasses = "templates";

constexpr Pass kPasses[] = {
    {"decompose", decompose, true},
    {"drop-absent", [](const Graph& graph, const Options&) { return drop_absent(graph); }, true},
    {"inline-convolutions", inline_convolutions, false, is_convolution},
    {"choose-layouts", plain<choose_layouts>, false, is_convolution},
    {"convolutions-to-matmuls", convolutions_to_matmuls, false, is_convolution},
    {"lower-convolutions", lower_convolutions, true, is_convolution},
    // Before merging, which would give several layers one scale, or join one to a router.
    {"quantize-matmuls", quantize_matmuls, true},
    {kTemplatePasses, nullptr},
    {"merge-matmuls", plain<merge_matmuls>},
    {"narrow-matmuls", narrow_matmuls},
    {"widen-matmuls", plain<widen_matmuls>},
    {"pad-matmuls", plain<pad_matmuls>},
    {"scatters-to-selects", plain<scatters_to_selects>},
    {"skip-ignored-rows", plain<skip_ignored_rows>},
    {"chunk-logits", plain<chunk_logits>},
    {"compact-scatters", plain<compact_scatters>},
    {"sort-scatters", sort_scatters},
    {"privatize-scatters", privatize_scatters},
    {"split-scans", split_scans},
    // After all that looks through views for patterns.
    {"place-operands", plain<place_operands>, true},
    {"share-buffers", plain<share_buffers>, true},
    {"join-gradients", plain<join_gradients>},
};

std::vector<Pass> all_passes() {
  std::vector<Pass> passes;
  for (const Pass& pass : kPasses) {
    if (pass.name != kTemplatePasses) {
      passes.push_back(pass);
      continue;
    }
    for (const KernelTemplate* each : kernel_templates())
      passes.push_back({each->pass_name, each->lower, true});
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

/// Whether a graph has only arithmetic and reductions, as an optimizer's update has. Apart from
/// `share-buffers`, each pass after `decompose` looks for something else, and would only copy it.
bool is_plain(const Graph& graph) {
  constexpr Op kPlain[] = {Op::constant, Op::index,     Op::pointwise, Op::view,
                           Op::reduce,   Op::upload,    Op::buffer,    Op::output,
                           Op::alias,    Op::parameter, Op::assign,    Op::finish};
  return !graph.is_joint() && std::ranges::all_of(graph.nodes(), [&](const auto& node) {
    return std::ranges::count(kPlain, node->op) != 0 || node->name == kForwardHalf ||
           node->name == kBackwardHalf;
  });
}

bool is_idle(const Pass& pass, const Graph& graph) {
  auto is_wanted = [&](const auto& node) { return pass.looks_for(node->op); };
  if (pass.looks_for != nullptr) return std::ranges::none_of(graph.nodes(), is_wanted);
  return pass.run != decompose && pass.run != plain<share_buffers> && is_plain(graph);
}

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
    if (!is_idle(pass, graph)) graph = run(pass, graph, options);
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
