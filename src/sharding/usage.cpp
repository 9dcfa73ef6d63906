#include "sharding/usage.h"

namespace hotpass::sharding {

std::pair<Pass, Pass> describe(const CompiledPasses& passes, const Usage& usage) {
  MemoryPlan memory = passes.forward.memory;
  std::unordered_map<int, int> units; // By buffer.
  for (size_t k = 0; k < usage.input_units.size(); ++k) {
    if (usage.input_units[k] < 0) continue;
    units[memory.parameters.at(k)] = usage.input_units[k];
    memory.lifetimes[memory.parameters[k]].bytes = 0;
  }
  Pass forward{.stops = place_stops(passes.forward, usage.input_units, {})};
  if (passes.backward == nullptr) {
    forward.bytes = memory.profile(usage.device, usage.sizes);
    return {forward, {}};
  }

  std::vector<int> saved_units(passes.saved_sizes, -1);
  size_t first_saved = memory.results.size() - passes.saved_tensors - passes.saved_sizes;
  for (size_t k = 0; k < passes.saved_tensors; ++k) {
    auto found = units.find(memory.results[first_saved + k]);
    saved_units.push_back(found != units.end() ? found->second : -1);
  }
  Pass backward{.stops = place_stops(*passes.backward, saved_units, usage.gradient_units)};
  std::vector<int64_t> bytes =
      plan_step(memory, passes.backward->memory, passes.saved_tensors, passes.saved_sizes)
          .profile(usage.device, usage.sizes);
  auto turn = bytes.begin() + static_cast<ptrdiff_t>(memory.length);
  forward.bytes.assign(bytes.begin(), turn + 1);
  backward.bytes.assign(turn, bytes.end());
  return {forward, backward};
}

void fit(Compilation& compilation, const Usage& usage, Request request, int64_t budget) {
  auto missing = compilation.likely_missing();
  if (!missing) return;
  auto fits_by = [&](auto peak_of) {
    return budget >= compilation.fit(budget, [&](const Partition& halves) {
      Program forward = make_forward(halves, compilation.options());
      Program backward = make_backward(halves, *missing, compilation.options());
      std::tie(request.forward, request.backward) =
          describe({forward, &backward, halves.saved_tensors, halves.saved_sizes}, usage);
      return peak_of(request);
    });
  };
  if (!fits_by(overlapped_peak)) fits_by(least_peak);
}

} // namespace hotpass::sharding
