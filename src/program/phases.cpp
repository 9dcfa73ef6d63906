#include "program/phases.h"

#include <cstdlib>
#include <set>

#include "support/integers.h"

namespace hotpass {
namespace {

/// Larger pages would spare more trips to torch's allocator, but fit fewer of its gaps.
constexpr int64_t kPageBytes = int64_t{4} << 20;
/// Where memory is tight, pages only spare tiny buffers a trip to the allocator.
constexpr int64_t kTightPageBytes = 64 << 10;
/// Fewer actions gain little from CUDA graphs.
constexpr size_t kFewestPhaseActions = 8;
constexpr size_t kFewestActionsAfterSize = 32;

/// The actions that end a phase, each plus one.
std::set<size_t> phase_ends(const Program& program) {
  const std::vector<Action>& actions = program.actions;
  std::map<const Atom*, size_t> symbol_ends;
  for (size_t k = 0; k < actions.size(); ++k) {
    for (const Allocation& allocation : actions[k].allocations) {
      for_each_atom(program.memory.lifetimes[allocation.view.buffer].bytes, [&](const Atom& atom) {
        if (atom.is_leaf()) symbol_ends[&atom] = k + 1;
      });
    }
  }
  std::set<size_t> ends{actions.size()}, epochs;
  for (auto [symbol, end] : symbol_ends) {
    epochs.insert(program.sizes.epoch_of(Expr(*symbol)));
    if (end + kFewestActionsAfterSize <= actions.size()) ends.insert(end);
  }
  for (size_t k = 0; k < actions.size(); ++k) {
    const auto* call = std::get_if<TorchCall>(&actions[k].work);
    bool gives_sizes =
        call != nullptr && call->results.epoch && epochs.contains(*call->results.epoch);
    // A check may be what rules out an impossible size.
    if (gives_sizes || std::holds_alternative<Check>(actions[k].work)) ends.insert(k + 1);
  }
  ends.erase(0);
  return ends;
}

Demand::Kind kind_of(const Allocation* allocation, bool keeps) {
  if (allocation == nullptr) return Demand::given;
  if (allocation->owner == Allocation::runtime) return Demand::temporary;
  return allocation->owner == Allocation::kept && keeps ? Demand::kept : Demand::tensor;
}

} // namespace

std::vector<Phase> find_phases(const Program& program) {
  std::vector<size_t> ends(program.buffer_count, Demand::kNever);
  for (size_t k = 0; k < program.actions.size(); ++k) {
    for (int buffer : program.actions[k].releases) ends[buffer] = k + 1;
  }
  std::vector<Phase> phases;
  for (size_t end : phase_ends(program))
    phases.push_back({.begin = phases.empty() ? 0 : phases.back().end, .end = end});

  auto phase_of = [&](size_t action) -> Phase& {
    return *std::ranges::upper_bound(phases, action, {}, &Phase::end);
  };
  auto add = [&](const View& view, const Allocation* allocation, size_t begin) {
    size_t end = ends[view.buffer];
    if (allocation != nullptr) phase_of(begin).members.push_back({&view, allocation, begin, end});
    if (end != Demand::kNever && (allocation == nullptr || end > phase_of(begin).end))
      phase_of(end - 1).members.push_back({&view, nullptr, begin, end});
  };
  for (const Arrival& input : program.inputs.values) {
    if (input.is_freed && input.is_addressed) add(input.view, nullptr, 0);
  }
  for (size_t k = 0; k < program.actions.size(); ++k) {
    Phase& phase = phase_of(k);
    for (const Allocation& allocation : program.actions[k].allocations) {
      add(allocation.view, &allocation, k);
      phase.sizes.push_back(allocation.bytes);
    }
    const auto* call = std::get_if<TorchCall>(&program.actions[k].work);
    if (call == nullptr || call->has_targets()) continue;
    phase.cuts.insert(phase.cuts.end(), {k, k + 1});
    for (const Arrival& result : call->results.values) {
      if (result.is_addressed) add(result.view, nullptr, k);
    }
  }
  for (Phase& phase : phases) {
    std::ranges::sort(phase.sizes);
    phase.sizes.erase(std::ranges::unique(phase.sizes).begin(), phase.sizes.end());
  }
  return phases;
}

ArenaPlan plan_phase(const Program& program, const Phase& phase, std::span<const int64_t> sizes,
                     const RunStyle& style) {
  const bool is_roomy = program.uses_cuda_graphs && may_share_allocations();
  ArenaRules rules{.begin = phase.begin,
                   .end = phase.end,
                   .cuts = phase.cuts,
                   .has_long_segments = is_roomy,
                   .reserves = program.reserves};
  if (may_share_allocations()) rules.page_bytes = is_roomy ? kPageBytes : kTightPageBytes;
  if (is_roomy) rules.gradients = program.keeping.gradient_bytes;
  if (is_roomy && !style.is_one_of_many && phase.end - phase.begin >= kFewestPhaseActions)
    rules.least_page_bytes = kSteadyPageBytes;
  rules.cuts.insert(rules.cuts.end(), style.pauses.begin(), style.pauses.end());
  std::ranges::sort(rules.cuts);

  std::vector<Demand> demands;
  demands.reserve(phase.members.size());
  for (const auto& [view, allocation, begin, end] : phase.members) {
    int64_t bytes = allocation != nullptr ? sizes[allocation->bytes] : span_bytes(*view, sizes);
    demands.push_back({kind_of(allocation, style.keeps), view->device, bytes, begin, end});
  }
  return plan_arena(std::move(demands), rules);
}

bool may_share_allocations() {
  static const bool is_checked = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING") != nullptr;
  return !is_checked;
}

int64_t span_bytes(const View& view, std::span<const int64_t> sizes) {
  int64_t span = 1;
  for (int k = 0; k < view.rank; ++k) {
    span = saturating_add(span,
                          saturating_multiply(sizes[view.sizes + k] - 1, sizes[view.strides + k]));
  }
  return saturating_multiply(std::max<int64_t>(span, 0), size_of(view.dtype));
}

} // namespace hotpass
