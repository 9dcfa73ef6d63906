#include "fusion/plan.h"

#include "kernel/transforms.h"

namespace hotpass {

void tile(Plan& plan, const Options& options) {
  std::vector<Step> steps;
  for (Step& step : plan.steps) {
    if (step.node == nullptr) {
      const Target& target = options.target(step.device);
      step.kernel = overlap_pieces(choose_width(step.kernel));
      step.tiling = choose_tiling(step.kernel, target);
      if (step.tiling.split) {
        auto [partial, total] = split_reductions(
            step.kernel, *step.tiling.split, step.tiling.parts(), [&](DType dtype, Expr size) {
              return plan.add_buffer(
                  {dense({.dtype = dtype, .device = step.device, .sizes = {size}})});
            });
        step.kernel = std::move(partial);
        steps.push_back(step);
        step.kernel = std::move(total);
        step.apart = "it combines the partial results of that kernel's threads";
        step.tiling = choose_tiling(step.kernel, target, false);
      } else if (target.cuda && step.tiling.loops) {
        step.kernel = merge_softmax_walks(step.kernel);
      }
    }
    steps.push_back(std::move(step));
  }
  plan.steps = std::move(steps);
}

Plan make_plan(const Graph& graph, const Options& options) {
  Plan plan = make_stages(graph);
  elide_copies(plan);
  advance_writes(plan);
  attach_epilogues(plan, options);
  fuse(plan, options);
  tile(plan, options);
  if (options.uses(Optimization::horizontal_fusion)) batch(plan, options);
  return plan;
}

std::string to_string(const Plan& plan) {
  std::string text;
  auto describe = [&](int buffer) { return str('#', buffer, ": ", plan.buffers[buffer].type); };
  for (const Step& step : plan.steps) {
    if (step.node == nullptr) {
      text += to_string(step.kernel);
      if (!step.twins.empty()) text += str("and ", step.twins.size(), " more like it\n");
      continue;
    }
    text +=
        str(join(step.results, ", ", describe), step.results.empty() ? "" : " = ",
            step.node->op == Op::call ? step.node->name : str(step.node->op), '(',
            join(step.operands, ", ", [](const Place& place) { return str('#', place.buffer); }),
            ")\n");
    if (step.has_epilogue()) text += str("with the epilogue ", step.kernel);
  }
  return text;
}

} // namespace hotpass
