// An optimizer's graph computes the new values of all parameters, and only then writes them:
//
//     new_a = a - grad_a        new_a = a - grad_a
//     new_b = b - grad_b   ->   a <- new_a
//     a <- new_a                new_b = b - grad_b
//     b <- new_b                b <- new_b
//
// Fusion looks only so far ahead, so each write is first moved up beside its value.

#include "fusion/dependencies.h"

namespace hotpass {
namespace {

/// The buffers in which the new values of parameters wait.
std::vector<bool> find_waiting(Plan& plan) {
  std::vector<bool> waits(plan.buffers.size());
  for (Statement& statement : plan.statements) {
    if (!statement.is_copy) continue;
    std::vector<int> ends = buffers_of(statement.kernel);
    waits[ends.front()] = plan.buffers[ends.back()].source == Buffer::given;
  }
  return waits;
}

/// Where a statement ends up. Those that move are appended to one that stays, their anchor.
struct NewPosition {
  size_t anchor = 0;
  /// 0 for the anchor itself. Moved statements that depend on each other share a number, that of
  /// the first of them, so that they stay adjacent.
  size_t chain = 0;

  auto operator<=>(const NewPosition&) const = default;
};

} // namespace

void advance_writes(Plan& plan) {
  const DependencyGraph dependencies(plan.statements);
  std::vector<bool> waits = find_waiting(plan);
  std::vector<NewPosition> last_use(plan.buffers.size());
  std::vector<std::pair<NewPosition, size_t>> order;
  NewPosition floor; // The last effect or parameter.
  for (size_t k = 0; k < plan.statements.size(); ++k) {
    Statement& statement = plan.statements[k];
    const NewPosition own{k, 0};
    bool writes_given = false;
    bool writes_waiting = false;
    NewPosition after = floor;
    NewPosition beside; // The last statement with which it could share a pass over a large buffer.
    for (int other : dependencies.predecessors(k)) after = std::max(after, order[other].first);
    statement.for_each_buffer([&](int buffer, bool is_written) {
      const Buffer& b = plan.buffers[buffer];
      writes_given |= is_written && b.source == Buffer::given;
      writes_waiting |= is_written && waits[buffer];
      if (b.type.numel() == statement.kernel.rows * statement.kernel.columns)
        beside = std::max(beside, last_use[buffer]);
      // The views of a shared buffer go by other names, so its dependencies are not known.
      if (b.is_shared) after = own;
    });
    after = std::max(after, beside);
    // A new value that moved for nothing would only leave its own readers behind.
    bool may_move =
        statement.node == nullptr && (writes_given || (writes_waiting && after == beside));
    if (statement.is(Op::parameter) || (statement.node != nullptr && statement.node->has_effect()))
      floor = own;
    if (after.chain == 0) after.chain = k;
    const NewPosition place = may_move ? after : own;
    statement.for_each_buffer(
        [&](int buffer, bool) { last_use[buffer] = std::max(last_use[buffer], place); });
    order.emplace_back(place, k);
  }
  std::ranges::sort(order);
  std::vector<Statement> statements;
  statements.reserve(order.size());
  for (auto [place, k] : order) statements.push_back(std::move(plan.statements[k]));
  plan.statements = std::move(statements);
}

} // namespace hotpass
