#include "program/input_writes.h"

#include "ir/loop.h"

namespace hotpass {
namespace {

/// On a GPU a failed check ends the process, and an operator throws only if it waits for a result.
/// A derivative is taken to accept what its forward has accepted.
bool is_fallible(const Action& action) {
  const auto* call = std::get_if<TorchCall>(&action.work);
  if (call == nullptr) return std::holds_alternative<Check>(action.work) || action.checks_on_host;
  const Node& node = *call->node;
  if (node.marks.backward || node.name.starts_with("runtime.")) return node.name == kLoop;
  return !action.device.is_cuda() || !node.name.starts_with("aten.") || node.marks.effect ||
         node.name.find("linalg_") != std::string::npos;
}

} // namespace

std::vector<int> inputs_written_by(const Program& program, size_t actions) {
  std::unordered_map<int, int> unwritten; // From buffers to positions.
  for (int k = 0; k < std::ssize(program.inputs.values); ++k) {
    const Arrival& input = program.inputs.values[k];
    if (input.is_assigned) unwritten.emplace(input.view.buffer, k);
  }
  std::vector<int> positions;
  for (size_t k = 0; k < actions && !unwritten.empty(); ++k) {
    for (const BufferUse& use : program.actions.at(k).uses) {
      if (!use.is_written) continue;
      if (auto entry = unwritten.extract(use.buffer)) positions.push_back(entry.mapped());
    }
  }
  return positions;
}

size_t count_fallible_actions(const Program& program) {
  size_t count = program.actions.size();
  while (count > 0 && !is_fallible(program.actions[count - 1])) --count;
  return count;
}

} // namespace hotpass
