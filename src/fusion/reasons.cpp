#include "fusion/reasons.h"

namespace hotpass {
namespace {

std::string_view reason_apart(const Group& writer, const Group& reader, const Plan& plan,
                              const Target& target) {
  if (!writer.is_kernel()) return "that one is not generated code";
  if (std::string_view obstacle = writer.obstacle_to(reader, target); !obstacle.empty())
    return obstacle;
  if (writer.match(reader, plan, target)) return "other work has to run between them";
  return "it needs elements that other threads of that kernel compute";
}

} // namespace

std::vector<std::string_view> reasons_apart(const std::vector<std::unique_ptr<Group>>& groups,
                                            const Plan& plan, const Options& options) {
  std::vector<std::string_view> reasons(groups.size());
  std::vector<std::optional<size_t>> writers(plan.buffers.size());
  for (size_t k = 0; k < groups.size(); ++k) {
    const Group& group = *groups[k];
    if (group.first().is_input()) continue;
    std::optional<size_t> writer;
    for (const Group::Use& use : group.uses()) {
      if (!use.is_written) writer = std::max(writer, writers[use.buffer]);
    }
    for (const Group::Use& use : group.uses()) {
      if (use.is_written) writers[use.buffer] = k;
    }
    if (writer && group.is_kernel()) {
      reasons[k] =
          reason_apart(*groups[*writer], group, plan, options.target(group.first().device));
    }
  }
  return reasons;
}

} // namespace hotpass
