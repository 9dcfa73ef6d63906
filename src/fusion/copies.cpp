#include <numeric>

#include "fusion/plan.h"
#include "ir/template_call.h"

namespace hotpass {
namespace {

/// The positions of statements.
struct Uses {
  size_t last_use = 0;
  size_t last_write = 0;
};

/// Whether a call may go on reading its operands after it has returned: a collective until its
/// wait, a copy between devices until its stream gets to it, a custom operator for as long as it
/// likes.
bool may_retain_operands(const Node* node) {
  if (node == nullptr || node->op != Op::call || is_template_call(*node)) return false;
  auto changes_device = [&](const Value* operand) {
    return !node->results.empty() && operand->type.rank() > 0 &&
           operand->type.device != node->type().device;
  };
  return node->has_effect() || !node->name.starts_with("aten.") ||
         std::ranges::any_of(node->operands, changes_device);
}

/// The buffer of a matmul's addend and that of its result, if they could be one.
std::optional<std::pair<int, int>> addend_and_result(const Statement& statement, const Plan& plan) {
  if (!statement.is(Op::matmul) || statement.operands.size() != 3) return std::nullopt;
  const Place& addend = statement.operands[2];
  const Type& whole = plan.buffers[addend.buffer].type;
  const Type& result = statement.node->type();
  bool fits =
      addend.type.rank() == result.rank() && addend.type.offset == 0 &&
      same_layout(addend.type, result) && whole.dtype == result.dtype &&
      (whole == result || (is_dense(whole) && is_dense(result) && whole.numel() == result.numel()));
  return fits ? std::optional(std::pair{addend.buffer, statement.results[0]}) : std::nullopt;
}

class CopyElision {
public:
  explicit CopyElision(Plan& plan)
      : plan_(plan), uses_(plan.buffers.size()), merged_(plan.buffers.size()) {
    std::iota(merged_.begin(), merged_.end(), 0);
    for (size_t k = 0; k < plan.statements.size(); ++k) {
      auto [from, to] = ends(plan.statements[k]);
      bool writes_back = plan.statements[k].is_copy && plan.buffers[to].source == Buffer::given;
      if (writes_back) write_backs_[to] = from;
      plan.statements[k].for_each_buffer([&](int buffer, bool is_written) {
        if (writes_back && is_written) return;
        uses_[buffer].last_use = std::max(uses_[buffer].last_use, k);
        if (is_written) uses_[buffer].last_write = k;
      });
      if (const Statement& statement = plan.statements[k]; may_retain_operands(statement.node)) {
        for (const Place& operand : statement.operands) {
          if (std::ranges::count(statement.results, operand.buffer) == 0)
            uses_[operand.buffer].last_use = plan.statements.size();
        }
      }
      // Without the write-backs, copies lead only to earlier buffers, and never in a circle.
      if (plan.statements[k].is_copy && !writes_back) copied_from_[to] = from;
      if (auto sum = addend_and_result(plan.statements[k], plan))
        copied_from_[sum->second] = sum->first;
    }
  }

  void run() {
    std::vector<Statement> kept;
    for (size_t k = 0; k < plan_.statements.size(); ++k) {
      Statement& statement = plan_.statements[k];
      if (auto sum = addend_and_result(statement, plan_)) add_in_place(*sum, statement, k);
      auto [from, to] = ends(statement);
      if (!statement.is_copy || !elide(merged_[from], to, k, uses_[to].last_write > k))
        kept.push_back(std::move(statement));
    }
    for (Statement& statement : kept)
      statement.for_each_buffer([&](int& buffer, bool) { buffer = merged_[buffer]; });
    plan_.statements = std::move(kept);
  }

private:
  static std::pair<int, int> ends(Statement& copy) {
    std::pair<int, int> found{-1, -1};
    copy.for_each_buffer(
        [&](int buffer, bool is_written) { (is_written ? found.second : found.first) = buffer; });
    return found;
  }

  /// Whether `buffer`, by way of further copies, is what `parameter` gets at the end.
  bool ends_up_in(int buffer, int parameter) const {
    auto back = write_backs_.find(parameter);
    for (int link = back == write_backs_.end() ? -1 : back->second; link >= 0;) {
      if (link == buffer) return true;
      auto source = copied_from_.find(link);
      link = source == copied_from_.end() ? -1 : source->second;
    }
    return false;
  }

  /// A matmul is as if it copied its addend, and then added to the copy.
  void add_in_place(std::pair<int, int> sum, const Statement& matmul, size_t now) {
    int addend = merged_[sum.first];
    if (addend != merged_[matmul.operands[0].buffer] &&
        addend != merged_[matmul.operands[1].buffer])
      elide(addend, sum.second, now, true);
  }

  bool elide(int from, int to, size_t now, bool is_overwritten) {
    Buffer& source = plan_.buffers[from];
    const Buffer& target = plan_.buffers[to];
    if (from == to) return true;
    if (target.source != Buffer::allocated || source.is_shared ||
        (source.is_output && target.is_output))
      return false;
    bool is_dead = uses_[from].last_use == now;
    if (source.source == Buffer::given) {
      // Work in the parameter itself, if its old value is done with and it gets this one anyway.
      if (target.is_output || target.is_shared || !ends_up_in(to, from) ||
          (is_overwritten && !is_dead))
        return false;
    } else if (is_overwritten ? !is_dead : uses_[from].last_write > now) {
      return false;
    }
    merged_[to] = from;
    uses_[from].last_use = std::max(uses_[from].last_use, uses_[to].last_use);
    if (is_overwritten) uses_[from].last_write = uses_[to].last_write;
    if (source.source == Buffer::allocated && target.is_output) source.type = target.type;
    source.is_output |= target.is_output;
    source.is_shared |= target.is_shared;
    return true;
  }

  Plan& plan_;
  std::vector<Uses> uses_;
  std::vector<int> merged_;
  std::unordered_map<int, int> copied_from_, write_backs_;
};

} // namespace

void elide_copies(Plan& plan) { CopyElision(plan).run(); }

} // namespace hotpass
