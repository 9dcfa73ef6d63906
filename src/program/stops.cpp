#include "program/stops.h"

#include <numeric>

namespace hotpass {
namespace {

/// For each buffer, the first action from which its memory is left alone. A call may return views
/// of its operands, which then stand for the same memory.
std::vector<size_t> ends_of_use(const Program& program) {
  std::vector<int> owners(program.buffer_count);
  std::iota(owners.begin(), owners.end(), 0);
  auto owner = [&](int buffer) {
    while (owners[buffer] != buffer) buffer = owners[buffer] = owners[owners[buffer]];
    return buffer;
  };
  std::vector<size_t> ends(program.buffer_count);
  for (size_t k = 0; k < program.actions.size(); ++k) {
    const auto* call = std::get_if<TorchCall>(&program.actions[k].work);
    const std::vector<BufferUse>& uses = program.actions[k].uses;
    for (auto [buffer, is_written, bytes] : uses) {
      if (call != nullptr && call->node->marks.aliases)
        owners[owner(buffer)] = owner(uses[0].buffer);
      ends[owner(buffer)] = k + 1;
    }
  }
  std::vector<size_t> result;
  result.reserve(ends.size());
  for (size_t buffer = 0; buffer < ends.size(); ++buffer)
    result.push_back(ends[owner(static_cast<int>(buffer))]);
  return result;
}

/// For each result, the first action before which it can be handed out.
std::vector<size_t> ready_times(const Program& program, const std::vector<size_t>& ends) {
  size_t sizes_known = 0;
  for (size_t k = 0; k < program.actions.size(); ++k) {
    const auto* call = std::get_if<TorchCall>(&program.actions[k].work);
    if (call != nullptr && call->results.epoch) sizes_known = k + 1;
  }
  std::vector<size_t> times;
  for (const Argument& result : program.graph->outputs()) {
    const auto* operand = result.get<Argument::Operand>();
    const View* view = operand != nullptr ? &program.outputs[operand->index] : nullptr;
    if (view == nullptr || ends[view->buffer] == 0) {
      times.push_back(result.is_none() ? 0 : program.actions.size());
    } else {
      times.push_back(std::max(ends[view->buffer], view->is_whole ? 0 : sizes_known));
    }
  }
  return times;
}

} // namespace

std::vector<std::optional<size_t>> first_uses(const Program& program) {
  std::vector<std::optional<size_t>> firsts(program.buffer_count);
  for (size_t k = program.actions.size(); k-- > 0;) {
    for (const BufferUse& use : program.actions[k].uses) firsts[use.buffer] = k;
  }
  return firsts;
}

std::vector<Stop> place_stops(const Program& program, std::span<const int> input_groups,
                              std::span<const int> result_groups) {
  HOTPASS_CHECK(input_groups.size() <= program.inputs.values.size() &&
                    result_groups.size() <= program.graph->outputs().size(),
                "there are groups for more values than the program has");
  auto firsts = first_uses(program);
  std::vector<size_t> ends = ends_of_use(program);
  std::vector<size_t> times = ready_times(program, ends);

  std::map<int, size_t> needed;
  std::map<int, size_t> done;
  std::map<int, size_t> ready;
  for (size_t k = 0; k < input_groups.size(); ++k) {
    int buffer = program.inputs.values[k].view.buffer;
    std::optional<size_t> first = firsts[buffer];
    if (input_groups[k] < 0 || !first) continue;
    size_t& earliest = needed.emplace(input_groups[k], *first).first->second;
    earliest = std::min(earliest, *first);
    done[input_groups[k]] = std::max(done[input_groups[k]], ends[buffer]);
  }
  for (size_t k = 0; k < result_groups.size(); ++k) {
    if (int group = result_groups[k]; group >= 0) ready[group] = std::max(ready[group], times[k]);
  }

  std::map<size_t, Stop> by_action;
  for (auto [group, action] : done) by_action[action].done.push_back(group);
  for (auto [group, action] : ready) by_action[action].ready.push_back(group);
  for (auto [group, action] : needed) by_action[action].needed.push_back(group);
  std::vector<Stop> stops;
  for (auto& [action, stop] : by_action) {
    stop.action = action;
    stops.push_back(std::move(stop));
  }
  return stops;
}

} // namespace hotpass
