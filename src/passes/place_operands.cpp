#include "ir/attention.h"
#include "ir/convolution.h"
#include "ir/scaled_matmul.h"
#include "ops/matmul.h"
#include "passes/passes.h"
#include "passes/placement.h"

namespace hotpass {
namespace {

bool is_blas_matrix(const Type& type) {
  int last = type.rank() - 1;
  auto runs_along = [&](int inner, int outer) {
    return (type.sizes[inner] == 1 || type.strides[inner] == 1) &&
           (type.sizes[outer] == 1 || proves_nonneg(type.strides[outer] - type.sizes[inner])) &&
           (!wants_aligned_rows(type) || type.sizes[inner] == 1 || has_aligned_rows(type, inner));
  };
  return runs_along(last, last - 1) || runs_along(last - 1, last);
}

Value* place_matrix(Builder& builder, Value* value) {
  Order order = row_major(value->type.rank());
  int last = order.back();
  int64_t across_rows = value->source_strides[last - 1];
  if (across_rows != 0 && across_rows < value->source_strides[last])
    std::swap(order[last - 1], order[last]);
  return place(builder, value, is_blas_matrix, order);
}

/// Float8 tensor cores read both factors along the inner axis.
Value* place_float8_factor(Builder& builder, Value* value, int inner) {
  auto accepts = [&](const Type& type) {
    return type.strides[inner] == 1 && proves_nonneg(type.strides[1 - inner] - type.sizes[inner]) &&
           (!type.device.is_cuda() || has_aligned_rows(type, inner));
  };
  return place(builder, value, accepts, {1 - inner, inner});
}

/// Attention reads what its regions capture by any strides.
void place_captures(Builder& builder, const Argument::List& region, std::vector<Value*>& operands) {
  for (const Argument& item : region) {
    const auto* reference = item.get<Argument::Operand>();
    if (reference == nullptr) continue;
    Value*& operand = operands[reference->index];
    if (!has_layout(operand->node->op))
      operand = place(builder, operand, [](const Type&) { return true; }, operand->order());
  }
}

} // namespace

Graph place_operands(const Graph& graph) {
  using A = AttentionArgument;
  return rewrite(graph, [](Rewriter& out, const Node& node) {
    const bool is_matmul = node.op == Op::matmul || node.op == Op::scaled_matmul;
    const bool is_attention = node.op == Op::attention || node.op == Op::attention_backward;
    if (!is_matmul && !is_attention && !is_convolution(node.op)) return false;
    std::vector<Value*> operands = out.operands_of(node);
    for (size_t k = 0; k < node.arguments.size(); ++k) {
      const auto* list = node.arguments[k].get<Argument::List>();
      if (list != nullptr && is_attention) place_captures(out, *list, operands);
      const auto* reference = node.arguments[k].get<Argument::Operand>();
      if (reference == nullptr) continue;
      Value*& operand = operands[reference->index];
      if (is_convolution(node.op)) {
        if (!has_layout(operand->node->op))
          operand = out.buffer(operand, dense(operand->type, channels_last(operand->type.rank())));
      } else if (is_matmul && k == 2 && operand->type.rank() > 1) {
        operand = out.buffer(operand, node.type());
      } else if (node.op == Op::scaled_matmul && k <= ScaledArgument::b) {
        operand = place_float8_factor(out, operand, k == ScaledArgument::a ? 1 : 0);
      } else if (is_matmul) {
        operand = k < 2 ? place_matrix(out, operand) : place_dense(out, operand);
      } else if (k < A::backward_count) {
        bool is_heads = k <= A::v || k == A::gradient || k == A::out || k == A::remainder;
        operand = is_heads ? place_heads(out, operand) : place_dense(out, operand);
      }
    }
    out.replace(node, out.copy(node, operands));
    return true;
  });
}

} // namespace hotpass
