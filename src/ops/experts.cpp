// Mixtures of experts: sorting the rows by expert, and one product for each group of rows.

#include "ops/indexing.h"
#include "ops/products.h"
#include "ops/table.h"

namespace hotpass {
namespace {

constexpr int64_t kBlock = 128; // Of rows that are counted together.

Tensor look_up(Tensor table, Tensor index) {
  Places places(index.sizes());
  places.read(index, table.size(0));
  return places.gather(table);
}

/// A stable counting sort. A row's place is the number of rows of earlier experts, plus those of
/// its own expert in earlier blocks, plus those before it in its own block.
Results route(const Call& c) {
  Expr experts = c.size(1);
  Tensor given = c.as(0, DType::i64);
  Expr rows = given.numel();
  if (!proves_nonneg(rows - 1)) refuse("there may be no rows");
  given = given.reshape({rows});
  Tensor ids =
      minimum(given.require(given >= 0, "an expert's id is below zero"), given.number(experts))
          .to(DType::i32);
  Expr blocks = ceil_div(rows, kBlock);

  auto matches = [&](const Shape& sizes, Expr row, Expr counts, Tensor wanted) {
    Tensor there = ids.view(sizes, {row}, less(row, rows));
    Tensor found = eq(there, wanted) & there.condition(counts * less(row, rows));
    return found.to(DType::i32).sum({1}).reshape({sizes[0]});
  };
  Shape cells{(experts + 1) * blocks, kBlock};
  Shape at = coordinates(cells);
  Tensor expert_of_cell = ids.number(0.0).broadcast(cells).formula(at[0] / blocks).to(DType::i32);
  Tensor counts = matches(cells, at[0] % blocks * kBlock + at[1], 1, expert_of_cell);
  Tensor totals = counts.scan(Math::add, 0);

  Shape pairs{rows, kBlock};
  at = coordinates(pairs);
  Expr other = at[0] / kBlock * kBlock + at[1];
  Tensor rank = matches(pairs, other, less(other, at[0]), ids.unsqueeze(1));
  Tensor cell =
      ids.to(DType::i64) * given.number(blocks) + ids.formula(coordinates({rows})[0] / kBlock);
  Tensor place = (look_up(totals - counts, cell) + rank).to(DType::i64);
  Value* order = c.decomposer.scatter(Math::second, place.number(0.0).broadcast({rows}).value(),
                                      place.position(0).value(), {Expr::variable(1, rows)},
                                      {place.value()}, {rows});
  return {place.with(order), place, totals.slice(0, blocks - 1, experts, blocks)};
}

/// The copy is as large as all the experts' inputs, so backward makes it again.
Tensor spread_rows(const Call& c) {
  Tensor x = c.tensor(0);
  Tensor order = c.tensor(1);
  Places places(c.out().sizes);
  places.read((order / order.number(c.size(3))).unsqueeze(1), x.size(0));
  places.follow(1);
  Tensor rows = places.gather(x);
  Value* copy = c.decomposer.buffer(rows.value(), dense(rows.value()->type));
  rows.value()->node->marks.recompute = copy->node->marks.recompute = true;
  return x.with(copy);
}

Tensor sum_rows(const Call& c) {
  Tensor x = c.tensor(0).widen();
  Shape sizes{c.out().sizes[0], c.size(3), x.size(1)};
  Places places(sizes);
  places.read(c.tensor(2).reshape({sizes[0], sizes[1], 1}), x.size(0));
  places.follow(2);
  return places.gather(x).sum({1});
}

/// `x` in memory with no gaps, its last two axes in whichever order they already have.
Value* as_matrices(Tensor x) {
  Order order = row_major(x.rank());
  const auto& steps = x.value()->steps;
  if (steps.end()[-2] != 0 && steps.end()[-2] < steps.back())
    std::swap(order.end()[-2], order.back());
  Tensor ordered = x.permute(order);
  Builder& out = x.builder();
  return out.alias(out.buffer(ordered.value(), dense(ordered.value()->type)),
                   dense(x.value()->type, order));
}

/// Torch's kernel reads the ends of the groups on the GPU. It needs rows of whole 16 bytes.
Tensor grouped_product(const Call& c, Tensor a, Tensor b) {
  Type type = dense({.dtype = c.out().dtype, .device = a.device(), .sizes = c.out().sizes});
  if (a.dtype() != type.dtype || b.dtype() != type.dtype || !is_float(type.dtype))
    refuse("it is not a float product");
  Tensor ends = c.as(2, DType::i32);
  Node node{.op = Op::grouped_matmul};
  node.arguments = {node.refer(as_matrices(a)), node.refer(as_matrices(b)),
                    node.refer(c.decomposer.buffer(ends.value(), dense(ends.value()->type)))};
  if (type.device.is_cuda() && type.dtype == DType::bf16 &&
      c.decomposer.options.target(type.device).capability >= 80 &&
      proves_multiple(c.tensor(0).size(1), 8) && proves_multiple(b.size(-1), 8)) {
    node.op = Op::call;
    node.name = "aten._grouped_mm.default";
    node.arguments.resize(5);
  }
  return a.with(c.decomposer.single(std::move(node), type));
}

Tensor grouped_mm(const Call& c) {
  Tensor y = grouped_product(c, c.tensor(0), c.tensor(1));
  Tensor ends = c.as(2, DType::i64);
  return where(y.position(0) < ends.slice(0, ends.size(0) - 1, 1), y, 0);
}

} // namespace

void add_experts(OperatorTable& t) {
  t.add("hotpass.route", route);
  t.add("hotpass.spread_rows", spread_rows);
  t.add("hotpass.sum_rows", sum_rows);
  t.add("hotpass.grouped_mm", grouped_mm);
  t.add("hotpass.grouped_outer",
        [](const Call& c) { return grouped_product(c, c.tensor(0).transpose(0, 1), c.tensor(1)); });
}

} // namespace hotpass
