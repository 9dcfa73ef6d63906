// Rewrites around matrix products.

#include "ops/products.h"

#include "ir/rewriter.h"
#include "passes/passes.h"

namespace hotpass {

Graph widen_products(const Graph& graph) {
  auto users = users_of(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    bool widens = node.op == Op::pointwise && node.math == Math::convert && node.marks.backward &&
                  node.type().dtype == DType::f32 && wants_aligned_rows(node.operands[0]->type);
    if (!widens) return false;
    Window window = window_of(node.operands[0]);
    const Node& product = *window.source->node;
    if (product.op != Op::matmul || !product.marks.backward || product.value(2) != nullptr ||
        users[window.source].size() != 1 || users[node.operands[0]].size() != 1) {
      return false;
    }
    // An activation's gradient is read again, and is cheaper to read in 16 bits.
    const auto& readers = users[&node.results[0]];
    if (readers.size() != 1 || readers[0]->op != Op::output) return false;
    Tensor wide =
        matmul({out, out[product.value(0)]}, {out, out[product.value(1)]}, {}, DType::f32);
    out.replace(node, {wide.view(node.type().sizes, window.map, window.valid).value()});
    return true;
  });
}

} // namespace hotpass
