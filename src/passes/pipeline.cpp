#include "passes/pipeline.h"

#include "ir/verify.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

struct Pass {
  std::string_view name;
  Graph (*run)(const Graph&, const Options&);
};

template <Graph (*run)(const Graph&)> Graph plain(const Graph& graph, const Options&) {
  return run(graph);
}

constexpr Pass kPasses[] = {
    {"decompose", decompose},
    {"drop-absent", [](const Graph& graph, const Options&) { return drop_absent(graph); }},
    {"lower-attention", lower_attention},
    {"widen-products", plain<widen_products>},
    {"pad-products", plain<pad_products>},
    {"compact-scatters", plain<compact_scatters>},
    {"place-operands", plain<place_operands>}, // After all that looks through views for patterns.
    {"share-buffers", plain<share_buffers>},
};

/// Every pass leaves dead nodes behind, and the next one counts users.
Graph run(const Pass& pass, const Graph& graph, const Options& options) {
  Graph result = prune(pass.run(graph, options));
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

Graph optimize(const Module& module, const Options& options, const Observer& observe) {
  Graph graph = inline_calls(module);
  for (const Pass& pass : kPasses) {
    graph = run(pass, graph, options);
    if (observe) observe(pass.name, graph);
  }
  return graph;
}

Graph run_pass(std::string_view name, const Graph& graph, const Options& options) {
  for (const Pass& pass : kPasses) {
    if (pass.name == name) return run(pass, graph, options);
  }
  fail("there is no pass '", name, "'; the passes are ",
       join(kPasses, ", ", [](const Pass& pass) { return pass.name; }));
}

} // namespace hotpass
