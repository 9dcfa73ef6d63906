#include "ops/matmul.h"
#include "passes/hoisting.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

constexpr int64_t kLeastPaddedWork = int64_t{1} << 26; // In multiply-adds.

Expr aligned(Expr size) {
  auto known = size.constant();
  if (!known || *known % 8 == 0 || *known < 8) return size;
  return round_up(size, *known > 1024 ? 64 : 8); // Whole cache lines, where that adds little.
}

} // namespace

Graph pad_matmuls(const Graph& graph) {
  auto users = users_of(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (node.op != Op::matmul || !wants_aligned_rows(node.value(0)->type)) return false;
    Tensor a(out, out[node.value(0)]);
    Tensor b(out, out[node.value(1)]);
    const Type& type = node.type();
    if ((type.numel() * a.size(-1)).hint() < kLeastPaddedWork) return false;
    Shape a_sizes = a.sizes();
    Shape b_sizes = b.sizes();
    a_sizes.end()[-1] = b_sizes.end()[-2] = aligned(a.size(-1));
    b_sizes.end()[-1] = aligned(b.size(-1));
    // The number of rows only matters if they lie side by side in memory.
    if (a.value()->source_strides.end()[-2] == 1) a_sizes.end()[-2] = aligned(a.size(-2));
    if (a_sizes == a.sizes() && b_sizes == b.sizes()) return false;

    Tensor bias;
    if (node.value(2) != nullptr) bias = zero_extended({out, out[node.value(2)]}, {b_sizes.back()});
    Tensor whole = matmul(zero_extended(a, a_sizes), zero_extended(b, b_sizes), bias, type.dtype);
    Value* result = whole.view(type.sizes, coordinates(type.sizes)).value();
    replace_keeping_layout(out, node, result, users[&node.results[0]]);
    return true;
  });
}

} // namespace hotpass
