// Mixtures of experts: choosing them, sorting the rows by expert, and one GEMM for each group of
// rows.

#include "ir/grouped_matmul.h"
#include "ops/indexing.h"
#include "ops/table.h"

namespace hotpass {
namespace {

constexpr int64_t kBlock = 64; // Of rows that are counted together.
constexpr int64_t kMostChoices = 16, kMostCandidates = 1024;
constexpr double kLargestI32 = 0x7fffffff;

/// Turns the bits of a float into an integer that is ordered as the float is, and back.
Tensor flip_negatives(Tensor bits) { return where(bits < 0, bits ^ kLargestI32, bits); }

Tensor bits_as(Tensor x, DType dtype) {
  return x.with(x.builder().pointwise(Math::bitcast, {x.value()}, dtype));
}

/// One maximum for each choice, over keys that hold a value above its position. As in torch's GPU
/// kernel, NaN is the largest and the first of equals wins. The CPU's breaks ties in its own way.
Results top_k(const Call& c) {
  Tensor x = c.tensor(0);
  if (!c.decomposer.options.target(x.device()).cuda) refuse("only a GPU has a rule for it");
  if (x.rank() == 0 || widened(x.dtype()) != DType::f32)
    refuse("it is not over 16- or 32-bit floats");
  c.ignore({4}); // They are sorted even if they need not be.
  int axis = c.axis(2, x.rank());
  int64_t k = c.size(1).constant().value_or(0);
  if (k < 1 || k > kMostChoices || !proves_within(x.size(axis) - k, kMostCandidates))
    refuse("it chooses too many, or among too many");

  Tensor direction = x.to(DType::i32).number(c.flag(3) ? 0.0 : -1.0);
  Tensor rank = where(is_nan(x), kLargestI32, flip_negatives(bits_as(x.widen(), DType::i32)));
  Tensor position = x.position(axis);
  Tensor keys =
      apply(Math::shift_left, {(rank ^ direction).to(DType::i64), 32}) | (position ^ kLargestI32);
  std::vector<Tensor> chosen;
  for (Tensor left = keys; std::ssize(chosen) < k;) {
    chosen.push_back(left.reduce(Math::max, {axis}));
    left = where(keys < chosen.back(), keys, -0x1p63);
  }
  Tensor best = concatenate(chosen, axis);
  Tensor high = apply(Math::shift_right, {best, 32}).to(DType::i32) ^ direction;
  return {bits_as(flip_negatives(high), DType::f32), (best & kLargestI32) ^ kLargestI32};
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

  Tensor block = ids.formula(coordinates({rows})[0] / kBlock);
  Places cell({rows});
  cell.read(ids, experts + 1);
  cell.read(block, blocks);
  Tensor zeros = ids.number(0.0).broadcast({experts + 1, blocks});
  Tensor counts = cell.scatter(c, Math::add, zeros, ids.number(1.0));
  Tensor so_far = counts.scan(Math::add, 1);
  Tensor totals = so_far.slice(1, blocks - 1, 1);
  Tensor ends = totals.scan(Math::add, 0);

  Shape pairs{rows, kBlock};
  Shape at = coordinates(pairs);
  Expr other = at[0] / kBlock * kBlock + at[1];
  Tensor same = eq(ids.view(pairs, {other}, less(other, rows)), ids.unsqueeze(1));
  Tensor rank = (same & same.condition(less(other, at[0]))).to(DType::i32).sum({1});
  Tensor before = cell.gather(ends - totals + so_far - counts);
  Tensor place = (before + rank.reshape({rows})).to(DType::i64);
  return {inverse_permutation(place), place, ends.slice(0, 0, experts).reshape({experts})};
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

Tensor grouped_gemm(const Call& c, Tensor a, Tensor b) {
  Type type = dense({.dtype = c.out().dtype, .device = a.device(), .sizes = c.out().sizes});
  if (a.dtype() != type.dtype || b.dtype() != type.dtype || !is_float(type.dtype))
    refuse("it is not a float matmul");
  Node node{.op = Op::grouped_matmul};
  node.arguments = {node.refer(a.value()), node.refer(b.value()),
                    node.refer(c.as(2, DType::i32).value())};
  node.arguments.resize(GroupedArgument::count);
  return a.with(c.decomposer.single(std::move(node), type));
}

} // namespace

void add_experts(OperatorTable& t) {
  t.add("topk.default", top_k);
  t.add("hotpass.route", route);
  t.add("hotpass.spread_rows", spread_rows);
  t.add("hotpass.sum_rows", sum_rows);
  t.add("hotpass.grouped_mm",
        [](const Call& c) { return grouped_gemm(c, c.tensor(0), c.tensor(1)); });
  t.add("hotpass.grouped_weight_gradient",
        [](const Call& c) { return grouped_gemm(c, c.tensor(0).transpose(0, 1), c.tensor(1)); });
}

} // namespace hotpass
