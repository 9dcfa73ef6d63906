// A scatter of one element into each row of a constant, as in the gradient of `gather`, is a
// selection. That fuses with its readers, so the large result is never filled or stored. Its sums
// along the rows are known too:
//
//     d = scatter.add(zeros, g, ids)   =>   d = where(column == ids, g, 0)
//     s = reduce.add(d, [1])                s = g

#include "ir/rewriter.h"
#include "ops/tensor.h"
#include "passes/hoisting.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

constexpr int64_t kLeastSelectedBytes = 1 << 20;

/// Where each row of a scatter's result finds its value and its index, and whether it has them.
struct RowSources {
  Shape sizes; ///< Of the result, with one column.
  Shape map;
  Expr valid = 1;

  Tensor of(Tensor x) const { return x.view(sizes, map, valid); }
};

std::optional<RowSources> find_row_sources(const Node& scatter) {
  if (scatter.op != Op::scatter || scatter.operands.size() != 3 ||
      (scatter.math != Math::add && scatter.math != Math::second) ||
      !constant_of(scatter.operands[0]) || scatter.type().bytes_hint() < kLeastSelectedBytes)
    return std::nullopt;
  const Shape& domain = scatter.operands[1]->type.sizes;
  const Shape places = scatter.arguments[0].shape();
  RowSources rows{.sizes = scatter.type().sizes, .map = Shape(domain.size(), 0)};
  if (places.back() != Expr::variable(static_cast<int>(domain.size()), rows.sizes.back()))
    return std::nullopt;
  rows.sizes.back() = 1;
  Shape left = coordinates(domain);
  for (size_t axis = 0; axis + 1 < places.size(); ++axis) {
    Expr at = coordinates(rows.sizes)[axis];
    if (places[axis] == 0) {
      rows.valid = rows.valid * less(at, 1);
      continue;
    }
    auto own = std::ranges::find(left, places[axis]);
    if (own == left.end()) return std::nullopt;
    rows.map[own - left.begin()] = at;
    rows.valid = rows.valid * less(at, domain[own - left.begin()]);
    *own = 0;
  }
  // An axis that is left over would send several elements to one row.
  return left == Shape(domain.size(), 0) ? std::optional(rows) : std::nullopt;
}

} // namespace

Graph scatters_to_selects(const Graph& graph) {
  auto users = users_of(graph);
  PerValue<Tensor> sums(graph); // Along the last axis, of a value with one element in each row.
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    Tensor sum = node.operands.empty() ? Tensor() : sums[node.operands[0]];
    if (sum && is_math(node, Math::convert)) sums[&node.results[0]] = sum.to(node.type().dtype);
    if (sum && node.op == Op::reduce && node.math == Math::add &&
        node.arguments[0].shape() == Shape{node.type().rank() - 1}) {
      out.replace(node, {sum.value()});
      return true;
    }
    auto rows = find_row_sources(node);
    if (!rows) return false;
    const Type& type = node.type();
    Tensor base(out, out.constant(*constant_of(node.operands[0]), type.dtype, {}, type.device));
    Tensor values(out, out[node.operands[1]]);
    values = rows->of(node.math == Math::add ? base + values : values);
    // Stored, so that every index is checked even if only a part of the result is read.
    Tensor index(out, out[node.operands[2]]);
    index = index.require_in_range((index >= 0) & (index < index.number(type.sizes.back())));
    index = rows->of(index.stored()).broadcast(type.sizes);
    Tensor is_hit = eq(index.position(type.rank() - 1), index) & index.condition(rows->valid);
    if (is_constant(base.value(), 0)) sums[&node.results[0]] = values;
    replace_keeping_layout(out, node, where(is_hit, values, base).value(), users[&node.results[0]]);
    return true;
  });
}

} // namespace hotpass
