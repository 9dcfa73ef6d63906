// Atomic adds to one address run one after another. Where many rows go into a small table, as in a
// histogram or the gradient of a relative position bias, that wait is all of the kernel's time.
// Neighbouring rows add into different copies of the table instead, which are then summed:
//
//                                            copies = scatter.add(zeros, rows, [row % n, ids])
//     t = scatter.add(base, rows, ids)  =>   t = base + reduce.add(copies, [0])

#include <bit>

#include "ir/rewriter.h"
#include "ops/tensor.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

/// Below these, the adds take no longer than clearing and summing the copies does.
constexpr int64_t kLeastRows = 1 << 15, kLeastAddsPerElement = 1024;
constexpr int64_t kMostCopies = 512, kLeastCopies = 8, kMostElementsInCopies = 1 << 18;

/// The rows of a scatter: the axes of its values whose destination only the indices decide.
struct ScatterRows {
  Expr position = 0;
  Expr count = 1;
};

ScatterRows scatter_rows(const Node& scatter) {
  const Shape& sizes = scatter.operands[1]->type.sizes;
  const Shape& map = scatter.arguments[0].shape();
  Shape at = coordinates(sizes);
  ScatterRows rows;
  for (int axis = 0; axis < std::ssize(sizes); ++axis) {
    if (std::ranges::any_of(map, [&](Expr e) { return uses_variable(e, axis); })) continue;
    rows = {rows.position * sizes[axis] + at[axis], rows.count * sizes[axis]};
  }
  return rows;
}

/// How many copies of its table `node` should add into, or 1.
int64_t copies_for(const Node& node, const Options& options) {
  if (node.op != Op::scatter || node.math != Math::add) return 1;
  const Type& table = node.type();
  if (!options.target(table.device).cuda || accumulator(table.dtype) != table.dtype) return 1;
  // A table of symbolic size may be large in another step.
  int64_t elements = table.numel().constant().value_or(0);
  if (elements == 0 || scatter_rows(node).count.hint() < kLeastRows ||
      node.operands[1]->type.numel().hint() < kLeastAddsPerElement * elements)
    return 1;
  int64_t copies = std::min(kMostCopies, kMostElementsInCopies / elements);
  return copies < kLeastCopies ? 1 : static_cast<int64_t>(std::bit_floor<uint64_t>(copies));
}

} // namespace

Graph privatize_scatters(const Graph& graph, const Options& options) {
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    int64_t count = copies_for(node, options);
    if (count == 1) return false;
    Tensor base(out, out[node.operands[0]]);
    Shape sizes = base.sizes();
    Shape map = node.arguments[0].shape();
    sizes.insert(sizes.begin(), count);
    map.insert(map.begin(), scatter_rows(node).position % count);
    std::vector<Value*> indices;
    for (size_t i = 2; i < node.operands.size(); ++i) indices.push_back(out[node.operands[i]]);
    Tensor copies =
        base.with(out.scatter(Math::add, base.number(0.0).broadcast(sizes).value(),
                              out[node.operands[1]], map, indices, node.arguments[1].shape()));
    Tensor total = base + copies.sum({0}).reshape(base.sizes());
    out.replace(node, {out.buffer(total.value(), node.type())});
    return true;
  });
}

} // namespace hotpass
