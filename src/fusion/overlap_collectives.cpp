// A collective is two statements: its start, and a wait that gives its result. This pass puts work
// between them. In the backward of a column-parallel layer:
//
//     dw = mm(x, g)                 dx = mm(g, w)
//     dx = mm(g, w)                 s = all_reduce(dx)
//     s = all_reduce(dx)     ->     dw = mm(x, g)
//     r = wait_tensor(s)            r = wait_tensor(s)
//     ... = f(r)                    ... = f(r)
//
// Starts keep their order, so ranks whose programs differ still pair the same collectives.

#include <deque>

#include "fusion/dependencies.h"

namespace hotpass {
namespace {

/// How many statements a start may overtake. Their inputs are held that much longer.
constexpr size_t kMostOvertaken = 16;
/// Each collective in flight holds its input and its result.
constexpr size_t kMostInFlight = 2;

bool is_functional_collective(const Statement& statement) {
  return statement.is(Op::call) && statement.node->name.starts_with("_c10d_functional.");
}

bool is_wait(const Statement& statement) {
  return is_functional_collective(statement) &&
         statement.node->name.ends_with(".wait_tensor.default");
}

bool is_start(const Statement& statement) {
  return is_functional_collective(statement) &&
         statement.node->name.find(".wait_") == std::string::npos && !statement.node->marks.aliases;
}

/// An order in which each start comes before the nearby statements that it does not need.
std::vector<int> hoist_starts(const Plan& plan, const DependencyGraph& dependencies) {
  std::vector<int> order;
  size_t floor = 0; // The first position after the last barrier.
  for (int k = 0; k < std::ssize(plan.statements); ++k) {
    order.push_back(k);
    if (is_start(plan.statements[k])) {
      size_t first = std::max(floor, order.size() - std::min(order.size(), kMostOvertaken + 1));
      StatementSet needed(dependencies);
      std::unordered_set<int> ahead;
      for (size_t position = order.size(); position-- > first;) {
        std::span<const int> one(&order[position], 1);
        if (one[0] == k || plan.statements[one[0]].is_input() || needed.is_tied_to(one)) {
          needed.add(one);
          ahead.insert(one[0]);
        }
      }
      std::stable_partition(order.begin() + static_cast<ptrdiff_t>(first), order.end(),
                            [&](int statement) { return ahead.contains(statement); });
    }
    if (plan.statements[k].is_barrier) floor = order.size();
  }
  return order;
}

/// Delays each wait until its result is needed. Waits keep their order too.
std::vector<int> sink_waits(Plan& plan, const DependencyGraph& dependencies,
                            const std::vector<int>& order) {
  std::vector<int> result;
  std::deque<int> waits;
  std::vector<bool> is_defined(plan.buffers.size());
  for (int k : order) {
    Statement& statement = plan.statements[k];
    if (is_wait(statement)) {
      waits.push_back(k);
      continue;
    }
    // What is overwritten may be the input of a collective, under any name.
    bool needs_all = statement.is(Op::finish) || (statement.is_barrier && !is_start(statement));
    statement.for_each_buffer(
        [&](int buffer, bool is_written) { needs_all |= is_written && is_defined[buffer]; });
    statement.for_each_buffer([&](int buffer, bool) { is_defined[buffer] = true; });
    auto is_needed = [&](int wait) {
      return needs_all || std::ranges::binary_search(dependencies.predecessors(k), wait);
    };
    while (std::ranges::any_of(waits, is_needed) ||
           (is_start(statement) && waits.size() >= kMostInFlight)) {
      result.push_back(waits.front());
      waits.pop_front();
    }
    result.push_back(k);
  }
  return result;
}

} // namespace

void overlap_collectives(Plan& plan) {
  if (std::ranges::none_of(plan.statements, is_start)) return;
  DependencyGraph dependencies(plan.statements);
  std::vector<Statement> reordered;
  for (int k : sink_waits(plan, dependencies, hoist_starts(plan, dependencies)))
    reordered.push_back(std::move(plan.statements[k]));
  plan.statements = std::move(reordered);
}

} // namespace hotpass
