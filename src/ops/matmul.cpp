// Matmuls, which become library nodes.

#include "ops/matmul.h"

#include "ops/table.h"

namespace hotpass {

Type padded(Type type, const Order& order) {
  Shape sizes = type.sizes;
  sizes[order.back()] = round_up(sizes[order.back()], 16 / size_of(type.dtype));
  type.strides = dense_strides(sizes, order);
  type.offset = 0;
  return type;
}

Tensor zero_extended(Tensor x, const Shape& sizes) {
  Shape at = coordinates(sizes);
  Expr inside = 1;
  for (int k = 0; k < x.rank(); ++k) inside = inside * less(at[k], x.size(k));
  return x.view(sizes, at, inside);
}

Tensor matmul(Tensor a, Tensor b, Tensor bias, DType dtype) {
  HOTPASS_CHECK(a.rank() >= 2 && b.rank() == a.rank() && a.size(-1) == b.size(-2),
                "the matrices do not fit together");
  Type type{.dtype = dtype, .device = a.device(), .sizes = a.sizes()};
  type.sizes.back() = b.size(-1);
  bool pads = wants_aligned_rows(a.value()->type) && b.size(-1) != 1;
  Node node{.op = Op::matmul};
  node.arguments = {node.refer(a.value()), node.refer(b.value()), node.refer(bias.value())};
  return a.with(
      a.builder().single(node, pads ? padded(type, row_major(type.rank())) : dense(type)));
}

namespace {

Tensor matmul_of(const Call& c, size_t first, Tensor bias = {}) {
  Tensor a = c.tensor(first);
  Tensor b = c.tensor(first + 1);
  DType dtype = c.out().dtype;
  if (!is_float(dtype) || a.dtype() != dtype || b.dtype() != dtype)
    refuse("its operands are not floats of one dtype");
  if (a.size(-1) != 1 || b.size(-2) != 1) return matmul(a, b, bias, dtype);
  Tensor outer = a.widen() * b.widen();
  return bias ? outer + bias.widen() : outer;
}

Tensor matmul_to_float32(const Call& c) {
  Tensor a = c.tensor(0);
  Tensor b = c.tensor(1);
  if (!c.decomposer.options.target(c.device()).cuda || !is_half(a.dtype()) ||
      b.dtype() != a.dtype() || c.out().dtype != DType::f32) {
    refuse("it does not take 16-bit operands to float32 on a GPU");
  }
  return matmul(a, b, {}, DType::f32);
}

Tensor matmul_with_bias(const Call& c) {
  Tensor bias = c.tensor(0);
  bool is_row = bias.sizes() == Shape{c.out().sizes.back()} && bias.dtype() == c.out().dtype;
  if (!is_row || c.number(3) != 1 || c.number(4) != 1) refuse("it adds more than a row");
  return matmul_of(c, 1, bias);
}

} // namespace

void add_matmul(OperatorTable& t) {
  t.add("mm.default bmm.default", [](const Call& c) { return matmul_of(c, 0); });
  t.add("addmm.default", matmul_with_bias);
  t.add("mm.dtype bmm.dtype", matmul_to_float32);
}

} // namespace hotpass
