// Message passing adds many rows into a table that is larger than the GPU's L2 cache, at places
// that follow no order. Each atomic add then reads and writes DRAM. Visiting the rows in the order
// of their destinations keeps the part of the table that is being updated in the cache:
//
//                                                order = aten.sort(part of the table that ids is
//                                                in)
//     t = scatter.add(base, rows, ids)     =>    t = scatter.add(base, rows[order], ids[order])
//
// `rows[order]` is never stored: the kernel computes the rows in that order. Scatters with the same
// indices, in any layer, share one sort. Its keys have 8 bits, which a radix sort does in one pass.

#include "ir/rewriter.h"
#include "ops/tensor.h"
#include "passes/passes.h"
#include "passes/row_permutation.h"

namespace hotpass {
namespace {

constexpr int64_t kParts = 256;
constexpr int64_t kUsualCacheBytes = 40 << 20;
/// Below these, the sort costs about as much as it saves.
constexpr int64_t kLeastRowBytes = 128, kLeastAddsPerRow = 3;

/// Whether `scatter` adds whole rows, along the first axis of its values, where one index says.
bool adds_whole_rows(const Node& scatter) {
  if (scatter.op != Op::scatter || scatter.math != Math::add || scatter.operands.size() != 3)
    return false;
  Shape map = coordinates(scatter.operands[1]->type.sizes);
  if (map.size() < 2) return false;
  map[0] = Expr::variable(static_cast<int>(map.size()), scatter.type().sizes[0]);
  Window index = window_of(scatter.operands[2]);
  for (int axis = 1; axis < std::ssize(map); ++axis) {
    if (std::ranges::any_of(index.map, [&](Expr e) { return uses_variable(e, axis); }))
      return false;
  }
  return index.valid == 1 && scatter.arguments[0].shape() == map &&
         order_of(scatter.type())[0] == 0;
}

bool is_worth_sorting(const Node& scatter, const Target& target) {
  const Type& values = scatter.operands[1]->type;
  int64_t rows = std::max<int64_t>(values.sizes[0].hint(), 1);
  int64_t cache = target.cache_bytes > 0 ? target.cache_bytes : kUsualCacheBytes;
  return target.cuda && scatter.type().bytes_hint() > cache &&
         values.bytes_hint() / rows >= kLeastRowBytes &&
         rows >= kLeastAddsPerRow * scatter.type().sizes[0].hint();
}

/// The positions of `ids`, ordered by the part of [0, extent) that each is in.
Tensor order_by_part(Tensor ids, Expr extent) {
  Tensor keys = (ids / ids.number(extent / kParts + 1)).to(DType::u8).stored();
  Node sort{.name = "aten.sort.default"};
  sort.arguments = {sort.refer(keys.value()), 0, false};
  Type order = keys.value()->type;
  order.dtype = DType::i64;
  return ids.with(&ids.builder().add(std::move(sort), {keys.value()->type, order}).results[1]);
}

} // namespace

Graph sort_scatters(const Graph& graph, const Options& options) {
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (!adds_whole_rows(node) || !is_worth_sorting(node, options.target(node.type().device)))
      return false;
    Tensor rows(out, out[node.operands[1]]);
    Shape first(rows.rank(), 0);
    first[0] = coordinates({rows.size(0)})[0];
    Tensor ids = rows.with(out[node.operands[2]]).view({rows.size(0)}, first);
    Tensor order = order_by_part(ids, node.type().sizes[0]);
    Tensor sorted = pick_rows(ids, order).stored().along(0, rows.rank()).broadcast(rows.sizes());
    std::vector<Value*> operands{out[node.operands[0]], pick_rows(rows, order).value(),
                                 sorted.value()};
    out.replace(node, out.copy(node, operands));
    return true;
  });
}

} // namespace hotpass
