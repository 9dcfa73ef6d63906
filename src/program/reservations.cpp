#include "program/reservations.h"

namespace hotpass {
namespace {

constexpr int64_t kLeastBytes = int64_t{128} << 20;
/// A buffer is huge if this many like it would be more than the program allocates at its peak.
constexpr int64_t kMostOfItsSize = 16;

} // namespace

std::vector<Allocation> find_reservations(const Program& forward) {
  const MemoryPlan& memory = forward.memory;
  auto life_of = [&](const Allocation& allocation) -> const Lifetime& {
    return memory.lifetimes[allocation.view.buffer];
  };
  auto bytes_of = [&](const Allocation& allocation) { return life_of(allocation).bytes.hint(); };

  std::vector<Allocation> candidates;
  for (const Action& action : forward.actions) {
    for (const Allocation& allocation : action.allocations) {
      if (allocation.view.device.is_cuda() && life_of(allocation).role == Lifetime::output &&
          bytes_of(allocation) >= kLeastBytes) {
        candidates.push_back(allocation);
      }
    }
  }
  if (candidates.empty()) return {};
  std::ranges::stable_sort(candidates, std::greater(), bytes_of);

  Device device = candidates.front().view.device;
  std::vector<int64_t> held = memory.profile(device);
  int64_t peak = std::ranges::max(held);
  int64_t least = (peak - memory.input_bytes(device)) / kMostOfItsSize;
  std::vector<Allocation> reservations;
  for (const Allocation& allocation : candidates) {
    int64_t bytes = bytes_of(allocation);
    std::span before = std::span(held).first(life_of(allocation).begin);
    if (allocation.view.device != device || bytes < least || before.empty() ||
        std::ranges::max(before) > peak - bytes) {
      continue;
    }
    for (int64_t& sum : before) sum += bytes;
    reservations.push_back(allocation);
  }
  return reservations;
}

} // namespace hotpass
