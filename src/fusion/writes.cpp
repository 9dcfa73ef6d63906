#include "fusion/plan.h"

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

} // namespace

void advance_writes(Plan& plan) {
  // A statement that stays, and then 0 for that statement or a number for a chain of those that
  // follow it.
  using Position = std::pair<size_t, size_t>;
  std::vector<bool> waits = find_waiting(plan);
  std::vector<Position> last_use(plan.buffers.size());
  std::vector<Position> last_write(plan.buffers.size());
  std::vector<std::pair<Position, size_t>> order;
  Position floor; // The last effect or parameter.
  for (size_t k = 0; k < plan.statements.size(); ++k) {
    Statement& statement = plan.statements[k];
    Position own{k, 0};
    bool writes_given = false;
    bool writes_waiting = false;
    Position after = floor;
    Position beside; // The last statement with which it could share the access to a large buffer.
    statement.for_each_buffer([&](int buffer, bool is_written) {
      const Buffer& b = plan.buffers[buffer];
      writes_given |= is_written && b.source == Buffer::given;
      writes_waiting |= is_written && waits[buffer];
      bool is_large = b.type.numel() == statement.kernel.rows * statement.kernel.columns;
      if (is_large) beside = std::max(beside, last_use[buffer]);
      // The views of a shared buffer go by other names, so its last use is not known.
      after = std::max(
          after, b.is_shared ? own : (is_written || is_large ? last_use : last_write)[buffer]);
    });
    // A new value that moved for nothing would only leave its own readers behind.
    bool may_move =
        statement.node == nullptr && (writes_given || (writes_waiting && after == beside));
    if (statement.node != nullptr &&
        (statement.node->has_effect() || statement.node->op == Op::parameter))
      floor = own;
    if (after.second == 0) after.second = k;
    Position place = may_move ? after : own;
    statement.for_each_buffer([&](int buffer, bool is_written) {
      last_use[buffer] = std::max(last_use[buffer], place);
      if (is_written) last_write[buffer] = place;
    });
    order.emplace_back(place, k);
  }
  std::ranges::sort(order);
  std::vector<Statement> statements;
  statements.reserve(order.size());
  for (auto [place, k] : order) statements.push_back(std::move(plan.statements[k]));
  plan.statements = std::move(statements);
}

} // namespace hotpass
