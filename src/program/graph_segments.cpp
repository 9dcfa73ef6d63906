#include "program/graph_segments.h"

#include <numeric>

namespace hotpass {
namespace {

constexpr size_t kFewestActions = 8;
/// Nothing in a segment starts, and nothing that it reads is freed, until all of it is queued.
constexpr size_t kMostActions = 64;
/// In bytes that an action allocates. A GPU takes as long to fill the first as a launch takes.
constexpr int64_t kLargestMean = int64_t{8} << 20;
constexpr int64_t kLargestSingle = int64_t{64} << 20;

bool may_join(const Program& program, const Action& action, Device device) {
  int64_t bytes = 0;
  for (const Allocation& allocation : action.allocations)
    bytes = saturating_add(bytes, program.memory.lifetimes[allocation.view.buffer].bytes.hint());
  return device.is_cuda() && action.device == device && action.only_queues &&
         bytes <= kLargestSingle;
}

/// `last_uses` gives each buffer's last action, and `groups` a number for each action's segment.
void share_out(GraphSegment& segment, const Program& program, const std::vector<size_t>& last_uses,
               const std::vector<size_t>& groups) {
  std::map<std::tuple<size_t, Allocation::Owner, std::optional<DType>>, size_t> blocks;
  std::vector<std::vector<size_t>> busy_until; // For each cell of each block.
  for (size_t k = segment.begin; k < segment.end; ++k) {
    for (const Allocation& allocation : program.actions[k].allocations) {
      if (allocation.owner == Allocation::user) continue;
      size_t last = last_uses[allocation.view.buffer];
      std::optional<DType> dtype;
      if (allocation.owner != Allocation::runtime) dtype = allocation.view.dtype;
      auto [entry, is_new] =
          blocks.try_emplace({groups[last], allocation.owner, dtype}, blocks.size());
      if (is_new) {
        segment.blocks.push_back({allocation.owner, dtype});
        busy_until.emplace_back();
      }
      GraphSegment::Block& block = segment.blocks[entry->second];
      std::vector<size_t>& busy = busy_until[entry->second];
      size_t cell = 0;
      while (cell < busy.size() && (busy[cell] >= k || block.cells[cell] != allocation.bytes))
        ++cell;
      if (cell == busy.size()) {
        block.cells.push_back(allocation.bytes);
        busy.emplace_back();
      }
      busy[cell] = last;
      block.pieces.push_back({allocation, cell});
    }
  }
}

} // namespace

bool GraphSegment::is_light(const Program& program, std::span<const int64_t> sizes) const {
  int64_t bytes = 0;
  for (const Action& action : actions(program)) {
    for (const Allocation& allocation : action.allocations)
      bytes = saturating_add(bytes, sizes[allocation.bytes]);
  }
  return bytes <= kLargestMean * static_cast<int64_t>(end - begin);
}

std::vector<GraphSegment> find_graph_segments(const Program& program) {
  const std::vector<Action>& actions = program.actions;
  std::vector<GraphSegment> segments;
  for (size_t begin = 0; begin < actions.size();) {
    Device device = actions[begin].device;
    size_t end = begin;
    while (end < actions.size() && may_join(program, actions[end], device)) ++end;
    size_t length = end - begin;
    size_t parts = length < kFewestActions ? 0 : (length + kMostActions - 1) / kMostActions;
    for (size_t k = 0; k < parts; ++k)
      segments.push_back({begin + length * k / parts, begin + length * (k + 1) / parts, device});
    begin = std::max(end, begin + 1);
  }

  std::vector<size_t> last_uses(program.buffer_count, actions.size());
  for (size_t k = 0; k < actions.size(); ++k) {
    for (int buffer : actions[k].releases) last_uses[buffer] = k;
  }
  std::vector<size_t> groups(actions.size() + 1);
  std::iota(groups.begin(), groups.end(), 0);
  for (const GraphSegment& segment : segments) {
    for (size_t k = segment.begin; k < segment.end; ++k) groups[k] = segment.begin;
  }
  for (GraphSegment& segment : segments) share_out(segment, program, last_uses, groups);
  return segments;
}

} // namespace hotpass
