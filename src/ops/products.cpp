// Matrix products and attention, which become library nodes.

#include "ops/products.h"

#include "ops/table.h"

namespace hotpass {

Type padded(Type type, const Order& order) {
  Shape sizes = type.sizes;
  sizes[order.back()] = round_up(sizes[order.back()], 16 / size_of(type.dtype));
  type.strides = dense_strides(sizes, order);
  type.offset = 0;
  return type;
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

Tensor product_of(const Call& c, size_t first, Tensor bias = {}) {
  Tensor a = c.tensor(first);
  Tensor b = c.tensor(first + 1);
  DType dtype = c.out().dtype;
  if (!is_float(dtype) || a.dtype() != dtype || b.dtype() != dtype)
    refuse("it is not a float product");
  if (a.size(-1) != 1) return matmul(a, b, bias, dtype);
  Tensor outer = a.widen() * b.widen();
  return bias ? outer + bias.widen() : outer;
}

Tensor product_with_bias(const Call& c) {
  Tensor bias = c.tensor(0);
  bool is_row = bias.sizes() == Shape{c.out().sizes.back()} && bias.dtype() == c.out().dtype;
  if (!is_row || c.number(3) != 1 || c.number(4) != 1) refuse("it adds more than a row");
  return product_of(c, 1, bias);
}

/// A result of attention, laid out [batch, position, head, feature] like the projections around it.
Type heads_type(const Type& like) {
  return dense({.dtype = like.dtype, .device = like.device, .sizes = like.sizes}, {0, 2, 1, 3});
}

Results results_of(Decomposer& decomposer, Node node, std::vector<Type> types) {
  Results results;
  for (Value& value : decomposer.add(std::move(node), std::move(types)).results) {
    results.emplace_back(decomposer, &value);
  }
  return results;
}

Results attention(const Call& c) {
  using A = AttentionArgument;
  Node node{.op = Op::attention, .arguments = std::vector<Argument>(A::count)};
  for (size_t k : {A::q, A::k, A::v, A::mask}) {
    if (c.has(k)) node.arguments[k] = node.refer(c.tensor(k).value());
  }
  node.arguments[A::dropout] = c.number(4);
  node.arguments[A::causal] = c.flag(5);
  node.arguments[A::scale] = c.number(6);
  if (c.number(4) > 0) {
    auto [seed, stream] = c.decomposer.random_stream(c.device(), c.node.marks.backward);
    node.arguments[A::seed] = node.refer(seed);
    node.arguments[A::stream] = stream;
  }
  return results_of(c.decomposer, node, {heads_type(c.out(0)), dense(c.out(1))});
}

Results attention_backward(const Call& c) {
  Value* lse = c.tensor(6).value();
  const Node& forward = *lse->node;
  if (forward.op != Op::attention) refuse("its forward is in another graph");
  Node node{
      .op = Op::attention_backward, .operands = forward.operands, .arguments = forward.arguments};
  for (Value* more : {c.tensor(0).value(), lse->node->result(), lse})
    node.arguments.push_back(node.refer(more));
  return results_of(c.decomposer, node,
                    {heads_type(c.out(0)), heads_type(c.out(1)), heads_type(c.out(2))});
}

} // namespace

void add_products(OperatorTable& t) {
  t.add("mm.default bmm.default", [](const Call& c) { return product_of(c, 0); });
  t.add("addmm.default", product_with_bias);
  t.add("hotpass.attention", attention);
  t.add("hotpass.attention_backward", attention_backward);
}

} // namespace hotpass
