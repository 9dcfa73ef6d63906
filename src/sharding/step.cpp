#include "sharding/step.h"

namespace hotpass::sharding {

std::pair<Pass, Pass> describe(const CompiledStep& step, Device device, const SymbolValues& sizes) {
  MemoryPlan memory = step.forward.memory;
  std::unordered_map<int, int> units; // By buffer.
  for (size_t k = 0; k < step.input_units.size(); ++k) {
    if (step.input_units[k] < 0) continue;
    units[memory.parameters.at(k)] = step.input_units[k];
    memory.lifetimes[memory.parameters[k]].bytes = 0;
  }
  Pass forward{.stops = place_stops(step.forward, step.input_units, {})};
  if (step.backward == nullptr) {
    forward.bytes = memory.profile(device, sizes);
    return {forward, {}};
  }

  std::vector<int> saved_units(step.saved_sizes, -1);
  size_t first_saved = memory.results.size() - step.saved_tensors - step.saved_sizes;
  for (size_t k = 0; k < step.saved_tensors; ++k) {
    auto found = units.find(memory.results[first_saved + k]);
    saved_units.push_back(found != units.end() ? found->second : -1);
  }
  Pass backward{.stops = place_stops(*step.backward, saved_units, step.gradient_units)};
  std::vector<int64_t> bytes =
      plan_step(memory, step.backward->memory, step.saved_tensors, step.saved_sizes)
          .profile(device, sizes);
  auto turn = bytes.begin() + static_cast<ptrdiff_t>(memory.length);
  forward.bytes.assign(bytes.begin(), turn + 1);
  backward.bytes.assign(turn, bytes.end());
  return {forward, backward};
}

} // namespace hotpass::sharding
