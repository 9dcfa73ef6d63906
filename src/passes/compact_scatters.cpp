// An embedding's gradient adds a few rows into a large table of zeros, which the next node reads
// again, to cast it or to add a tied head's gradient. The rows are summed in a buffer of their own
// size instead, and that reader gathers from it:
//
//                                              slot = scatter.min(n, arange(n), ids)  # [table]
//     t = scatter.add(zeros, rows, ids)   =>   sums = scatter.add(zeros[n + 1], rows, slot[ids])
//     y = f(t)                                 y = f(gather(sums, slot))

#include "passes/compact_scatters.h"

#include "ir/rewriter.h"
#include "ops/tensor.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

constexpr int64_t kLeastSparsity = 2; // Rows of the table for each row that is added.
constexpr int64_t kLeastTableBytes = 4 << 20;

/// Whether `scatter` adds whole rows to a matrix of zeros, each at a row that one index gives.
bool adds_rows_to_zeros(const Node& scatter) {
  if (scatter.op != Op::scatter || scatter.math != Math::add || scatter.operands.size() != 3)
    return false;
  const Shape& domain = scatter.operands[1]->type.sizes;
  const Shape& table = scatter.type().sizes;
  if (!is_constant(scatter.operands[0], 0) || table.size() != 2 || domain.empty() ||
      domain.back() != table[1])
    return false;
  auto last = static_cast<int>(domain.size()) - 1;
  Window index = window_of(scatter.operands[2]);
  return scatter.arguments[0].shape() ==
             Shape{Expr::variable(last + 1, table[0]), coordinates(domain).back()} &&
         index.valid == 1 && std::none_of(index.map.begin(), index.map.end(), [&](Expr e) {
           return uses_variable(e, last);
         });
}

/// Each row of the table gets a slot: the position of the first of the rows that go to it.
Tensor compact(Tensor rows, Tensor index, const Shape& table) {
  Builder& out = rows.builder();
  Expr count = rows.size(0);
  Expr width = rows.size(1);
  Tensor none = index.number(count).to(DType::i32);
  Shape by_index{Expr::variable(1, table[0])};
  Tensor slots = index.with(out.scatter(Math::min, none.broadcast({table[0]}).value(),
                                        index.position(0).to(DType::i32).value(), by_index,
                                        {index.value()}, {table[0]}));
  Tensor slot_of_row =
      index.with(out.gather(slots.value(), {count}, by_index, {index.value()}, {table[0]}));

  // One more slot, which stays zero, serves the rows that get nothing.
  auto spread = [&](Tensor slot) {
    return slot.to(DType::i64).unsqueeze(1).broadcast({slot.size(0), width}).value();
  };
  Shape by_slot{Expr::variable(2, count + 1), Expr::variable(1, width)};
  Value* sums = out.scatter(Math::add, rows.number(0.0).broadcast({count + 1, width}).value(),
                            rows.value(), by_slot, {spread(slot_of_row)}, {count + 1});
  return rows.with(out.gather(sums, table, by_slot, {spread(slots)}, {count + 1}));
}

/// The slots that `compact` has spread into this index, or null.
const Node* slots_behind(Value* index) {
  Window window = window_of(index);
  const Node& wide = *window.source->node;
  bool is_spread = window.valid == 1 && index->type.rank() == 2 &&
                   window.map == Shape{coordinates(index->type.sizes)[0]};
  return is_spread && is_math(wide, Math::convert) ? wide.operands[0]->node : nullptr;
}

} // namespace

Value* compacted_rows(Value* table) {
  const Node& read = *table->node;
  if (read.op != Op::gather || read.operands.size() != 2 ||
      !adds_rows_to_zeros(*read.operands[0]->node))
    return nullptr;
  const Node& sums = *read.operands[0]->node;
  const Node* slots = slots_behind(read.operands[1]);
  const Node* slot_of_row = slots_behind(sums.operands[2]);
  if (slots == nullptr || slots->op != Op::scatter || slots->math != Math::min ||
      slots->operands.size() != 3 || slot_of_row == nullptr || slot_of_row->op != Op::gather)
    return nullptr;
  Value* rows = slots->operands[2];
  bool has_spare_slot = sums.type().sizes[0] == rows->type.numel() + 1;
  return has_spare_slot && slot_of_row->operands[0]->node == slots &&
                 slot_of_row->operands[1] == rows
             ? rows
             : nullptr;
}

Graph compact_scatters(const Graph& graph) {
  auto users = users_of(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (!adds_rows_to_zeros(node)) return false;
    const Type& table = node.type();
    Tensor rows(out, out[node.operands[1]]);
    Expr count = product(Shape(rows.sizes().begin(), rows.sizes().end() - 1));
    // A table that is used as it stands has to be filled anyway.
    const auto& readers = users[&node.results[0]];
    if (table.bytes_hint() < kLeastTableBytes ||
        table.sizes[0].hint() < kLeastSparsity * count.hint() || readers.size() != 1 ||
        readers[0]->op != Op::pointwise) {
      return false;
    }
    Tensor index = Tensor(out, out[node.operands[2]]).slice(rows.rank() - 1, 0, 1).reshape({count});
    out.replace(node, {compact(rows.reshape({count, table.sizes[1]}), index, table.sizes).value()});
    return true;
  });
}

} // namespace hotpass
