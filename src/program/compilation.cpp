#include "program/compilation.h"

#include "ir/attention.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "partition/weights.h"
#include "passes/accumulate_gradients.h"
#include "passes/passes.h"
#include "program/keeping.h"
#include "program/splice.h"

namespace hotpass {
namespace {

bool has_dropout(const Node& attention) {
  return attention.value(AttentionArgument::seed) != nullptr;
}

} // namespace

Program make_forward(const Partition& halves, const Options& options) {
  Program program = make_program(prune(halves.forward), options, /*follows_guards=*/true);
  if (!halves.backward.nodes().empty()) plan_keeping(program, halves);
  program.reserves = options.uses(Optimization::reservations);
  return program;
}

Program make_backward(const Partition& halves, const std::vector<bool>& missing,
                      const Options& options) {
  HOTPASS_CHECK(!halves.backward.nodes().empty(), "the graph has no backward");
  Program program = make_program(prune(drop_absent(halves.backward, missing)), options);
  mark_freed_inputs(program, halves);
  return program;
}

Compilation::Compilation(std::string_view text, Options options, const Observer& observe)
    : options_(std::move(options)) {
  const Module module = parse_module(text);
  Graph graph = optimize(module, options_, observe);
  if (!graph.is_joint()) {
    is_spliced_ = calls_halves(graph);
    halves_.forward = is_spliced_ ? splice(graph, module, options_, observe) : std::move(graph);
    return;
  }
  halves_ = partition(graph, options_);
  joint_ = std::move(graph);
  for (const Graph* half : {&halves_.forward, &halves_.backward}) {
    if (options_.verify) verify(*half);
    if (observe) observe(half->name, *half);
  }
}

Program Compilation::forward() const {
  return is_spliced_
             ? make_program(without_dead_nodes(halves_.forward), options_, /*follows_guards=*/true)
             : make_forward(halves_, options_);
}

std::optional<std::vector<bool>> Compilation::likely_missing() const {
  if (halves_.backward.nodes().empty()) return std::nullopt;
  std::vector<bool> has_axes;
  for (const Value* parameter : halves_.backward.parameters()) {
    if (parameter->node->marks.backward)
      has_axes.push_back(parameter->type.kind != Type::tensor || parameter->type.rank() > 0);
  }
  bool has_loss = std::find(has_axes.begin(), has_axes.end(), false) != has_axes.end();
  return has_loss ? has_axes : std::vector<bool>(has_axes.size());
}

bool Compilation::draws() const {
  return std::ranges::any_of(halves_.forward.nodes(),
                             [](const auto& node) { return node->marks.random; });
}

bool Compilation::draws_in_attention() const {
  return std::ranges::any_of(halves_.forward.nodes(), [&](const auto& node) {
    return node->op == Op::attention
               ? has_dropout(*node) && options_.target(node->type().device).cuda
               : node->marks.random && node->name.starts_with("aten._scaled_dot_product");
  });
}

int64_t Compilation::streams() const {
  int64_t count = 0;
  for (const auto& node : halves_.forward.nodes()) {
    if (node->op == Op::random) count = std::max(count, node->arguments[0].integer() + 1);
    if (node->op == Op::attention && has_dropout(*node))
      count = std::max(count, node->arguments[AttentionArgument::stream].integer() + 1);
  }
  return count;
}

int64_t Compilation::fit(const Budget& budget) {
  auto missing = likely_missing();
  if (!joint_ || !missing) return memory().peak(budget.device, budget.sizes);
  return fit(budget.bytes, [&](const Partition& halves) {
    return plan_step(halves, *missing, options_).peak(budget.device, budget.sizes);
  });
}

int64_t Compilation::fit(int64_t bytes, const PeakOf& peak_of) {
  HOTPASS_CHECK(joint_.has_value(), "the graph has no backward");
  Fit fit = fit_budget(*joint_, options_, bytes, peak_of);
  halves_ = std::move(fit.halves);
  if (options_.verify) {
    verify(halves_.forward);
    verify(halves_.backward);
  }
  return fit.peak;
}

void Compilation::recompute_from_weights(std::span<const int> positions) {
  if (!joint_) return;
  mark_weights(*joint_, positions);
  halves_ = partition(*joint_, options_);
}

Program Compilation::accumulating_backward(const std::vector<bool>& missing,
                                           std::span<const size_t> positions) const {
  HOTPASS_CHECK(joint_.has_value(), "the graph has no backward");
  const std::vector<Value*> parameters = joint_->parameters();
  const bool is_skipped = options_.skipped_passes.contains(kAccumulateGradients);
  std::vector<ExistingGradient> existing;
  for (size_t position : positions) {
    existing.push_back(
        {position, is_skipped ? Type{.kind = Type::object} : parameters.at(position)->type});
  }
  Graph graph =
      prune(accumulate_gradients(prune(drop_absent(halves_.backward, missing)), existing));
  if (options_.verify) verify(graph);
  Program program = make_program(std::move(graph), options_);
  for (int buffer : std::span(program.memory.parameters).last(positions.size()))
    program.memory.lifetimes[buffer].role = Lifetime::gradient;
  return program;
}

MemoryPlan Compilation::memory() const {
  return plan_step(halves_, likely_missing().value_or(std::vector<bool>()), options_);
}

} // namespace hotpass
