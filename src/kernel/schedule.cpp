#include "kernel/schedule.h"

#include <unordered_set>

namespace hotpass {
namespace {

bool ends_phase(const Operation& op) {
  return op.code == Code::reduce_row || op.code == Code::sum_exp;
}
bool accumulates(const Operation& op) { return ends_phase(op) || op.code == Code::reduce_column; }

/// `roots` and what they need that is not `known`, in order. Marks all of it known.
std::vector<Id> closure(const LoweredKernel& kernel, std::vector<Id> roots,
                        std::vector<bool>& known) {
  std::vector<Id> found;
  while (!roots.empty()) {
    Id id = roots.back();
    roots.pop_back();
    if (known[id] || kernel.code[id].code == Code::constant) continue;
    known[id] = true;
    found.push_back(id);
    for_each_input(kernel.code[id], [&](Id input) { roots.push_back(input); });
  }
  std::sort(found.begin(), found.end());
  return found;
}

/// For each instruction, the first phase in which it can run.
std::vector<size_t> find_phases(const LoweredKernel& kernel) {
  std::vector<size_t> phase(kernel.code.size());
  for (size_t id = 0; id < phase.size(); ++id) {
    const Operation& op = kernel.code[id];
    for_each_input(op, [&](Id input) {
      bool waits =
          ends_phase(kernel.code[input]) && !(op.code == Code::sum_exp && input == op.operands[1]);
      phase[id] = std::max(phase[id], phase[input] + (waits ? 1 : 0));
    });
  }
  return phase;
}

/// Moves each select that shares its condition with an earlier one as near to that as its operands
/// allow. A GPU has only a few registers for conditions.
void gather_selects(const LoweredKernel& kernel, std::vector<Id>& order) {
  auto condition_of = [&](Id id) {
    const Operation& op = kernel.code[id];
    return op.code == Code::math && op.math == Math::where ? op.operands[0] : kNone;
  };
  std::unordered_set<Id> seen;
  for (auto select = order.begin(); select != order.end(); ++select) {
    const Id condition = condition_of(*select);
    if (condition == kNone || !kernel.code[condition].by_lane || seen.insert(condition).second)
      continue;
    auto stops = [&](Id id) {
      return condition_of(id) == condition || kernel.code[id].code == Code::load ||
             std::ranges::count(kernel.code[*select].operands, id) != 0;
    };
    std::rotate(std::find_if(std::reverse_iterator(select), order.rend(), stops).base(), select,
                select + 1);
  }
}

} // namespace

Schedule make_schedule(const LoweredKernel& kernel, bool keeps_values) {
  const auto count = static_cast<Id>(kernel.code.size());
  std::vector<size_t> phase_of = find_phases(kernel);
  std::vector<std::vector<Id>> roots(1);
  std::vector<Id> last;
  std::vector<bool> summed(count);
  for (Id id = 0; id < count; ++id) {
    const Operation& op = kernel.code[id];
    summed[id] = op.code == Code::reduce_column;
    if (op.is_sink() && op.level == Level::column) {
      last.push_back(id);
    } else if (op.is_sink() || accumulates(op)) {
      roots.resize(std::max(roots.size(), phase_of[id] + 1));
      roots[phase_of[id]].push_back(id);
    }
  }

  Schedule schedule{.epilogue = closure(kernel, last, summed)};
  std::vector<bool> known(count);
  for (size_t p = 0; p < roots.size(); ++p) {
    // Loads come first, so that they are all in flight together. A thread that keeps its values
    // starts even those that later phases need.
    std::vector<Id> wanted = roots[p];
    for (size_t later = p + 1; keeps_values && later < roots.size(); ++later) {
      wanted.insert(wanted.end(), roots[later].begin(), roots[later].end());
    }
    std::vector<bool> scratch = known;
    std::vector<Id> loads = closure(kernel, wanted, scratch);
    std::erase_if(loads,
                  [&](Id id) { return kernel.code[id].code != Code::load || phase_of[id] > p; });
    std::vector<Id> order = closure(kernel, loads, known);
    for (Id id : closure(kernel, roots[p], known)) order.push_back(id);

    Schedule::Phase& phase = schedule.phases.emplace_back();
    for (Id id : order) {
      const Operation& op = kernel.code[id];
      (op.by_column || accumulates(op) ? phase.sweep : phase.setup).push_back(id);
      if (op.by_column && !keeps_values && !accumulates(op)) known[id] = false;
    }
    gather_selects(kernel, phase.sweep);
  }
  return schedule;
}

} // namespace hotpass
