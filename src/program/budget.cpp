// A price on each saved byte makes the minimum cut give up what is cheapest to compute again. The
// cut knows nothing of how long a value then lives, so each candidate is planned, and the plan
// decides.

#include "program/budget.h"

#include "passes/passes.h"

namespace hotpass {
namespace {

constexpr int64_t kHighestPrice = 1024;
constexpr int kRefinements = 5;

} // namespace

MemoryPlan plan_step(const Partition& halves, const std::vector<bool>& missing,
                     const Options& options) {
  auto memory_of = [&](const Graph& graph) {
    Plan plan = make_plan(graph, options);
    return plan_memory(plan);
  };
  MemoryPlan forward = memory_of(prune(halves.forward));
  if (halves.backward.nodes().empty()) return forward;
  return plan_step(forward, memory_of(prune(drop_absent(halves.backward, missing))),
                   halves.saved_tensors, halves.saved_sizes);
}

Fit fit_budget(const Graph& joint, const Options& options, int64_t bytes, const PeakOf& peak_of) {
  auto attempt = [&](const Prices& prices) {
    Fit fit{partition(joint, options, prices)};
    fit.peak = peak_of(fit.halves);
    return fit;
  };
  Prices prices;
  Fit best = attempt(prices);
  while (best.peak > bytes) {
    if (prices.early >= kHighestPrice) return best;
    prices.late = prices.early;
    prices.early = std::max(2 * prices.early, int64_t{1});
    if (Fit fit = attempt(prices); fit.peak < best.peak) best = std::move(fit);
  }

  // Equal layers all change at one price, though it may be enough that the first few do. Those are
  // the best to recompute: backward reaches them when most else has been freed.
  double too_few = 0;
  double enough = 1;
  for (int k = 0; k < kRefinements && prices.early > 0; ++k) {
    prices.early_share = (too_few + enough) / 2;
    Fit fit = attempt(prices);
    (fit.peak <= bytes ? enough : too_few) = prices.early_share;
    if (fit.peak <= bytes) best = std::move(fit);
  }
  return best;
}

} // namespace hotpass
