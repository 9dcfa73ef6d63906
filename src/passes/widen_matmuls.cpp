// Under autocast a weight's gradient leaves its GEMM in 16 bits and is then cast to f32. The GEMM
// accumulates in f32 anyway, so it may as well write that:
//
//     d: bf16 = matmul(x.T, g)     =>    dw: f32 = matmul(x.T, g)
//     dw: f32 = convert(d)

#include "ops/matmul.h"
#include "passes/passes.h"

namespace hotpass {

Graph widen_matmuls(const Graph& graph) {
  auto users = users_of(graph);
  // An activation's gradient is read again, and is cheaper to read in 16 bits.
  std::function<bool(const Value*)> is_only_returned = [&](const Value* value) {
    return std::ranges::all_of(users[value], [&](Node* user) {
      if (user->op == Op::view) return is_only_returned(user->result());
      const auto* readers = user->op == Op::pointwise && user->math == Math::convert
                                ? &users[user->result()]
                                : nullptr;
      return readers != nullptr && readers->size() == 1 && readers->front()->op == Op::output;
    });
  };
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (node.op != Op::pointwise || node.math != Math::convert || !node.marks.backward ||
        !wants_aligned_rows(node.operands[0]->type))
      return false;
    Window window = window_of(node.operands[0]);
    const Node& gemm = *window.source->node;
    if ((gemm.op != Op::matmul && gemm.op != Op::scaled_matmul) || !gemm.marks.backward ||
        gemm.value(2) != nullptr || !is_only_returned(window.source)) {
      return false;
    }
    Type type = gemm.type();
    type.dtype = DType::f32;
    Tensor wide =
        gemm.op == Op::scaled_matmul
            ? Tensor(out, out.single(gemm.with(out.operands_of(gemm)), type))
            : matmul({out, out[gemm.value(0)]}, {out, out[gemm.value(1)]}, {}, DType::f32);
    out.replace(node, {wide.view(node.type().sizes, window.map, window.valid).value()});
    return true;
  });
}

} // namespace hotpass
