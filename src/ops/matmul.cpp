// Matmuls and attention, which become library nodes.

#include "ops/matmul.h"

#include "ir/attention.h"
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

Tensor matmul_with_bias(const Call& c) {
  Tensor bias = c.tensor(0);
  bool is_row = bias.sizes() == Shape{c.out().sizes.back()} && bias.dtype() == c.out().dtype;
  if (!is_row || c.number(3) != 1 || c.number(4) != 1) refuse("it adds more than a row");
  return matmul_of(c, 1, bias);
}

/// A result of attention, laid out [batch, position, head, feature] like the projections around it.
Type heads_type(const Value* like) {
  const Type& type = like->type;
  return dense({.dtype = type.dtype, .device = type.device, .sizes = type.sizes}, {0, 2, 1, 3});
}

Results results_of(Builder& builder, Node& node) {
  Results results;
  for (Value& value : node.results) results.emplace_back(builder, &value);
  return results;
}

Results attention_of(const Call& c) {
  AttentionInputs inputs{c.tensor(0), c.tensor(1), c.tensor(2), c.has(3) ? c.tensor(3) : Tensor(),
                         c.number(4), c.flag(5),   c.number(6)};
  for (const Tensor& x : {inputs.q, inputs.k, inputs.v}) {
    if (x.rank() != 4) refuse("its operands are not heads");
  }
  return results_of(c.decomposer, attention(c.decomposer, inputs, c.node.marks.backward));
}

Results attention_backward_of(const Call& c) {
  Node& forward = *c.tensor(6).value()->node;
  if (forward.op != Op::attention) refuse("its forward is in another graph");
  return results_of(c.decomposer, attention_backward(c.decomposer, forward, c.tensor(0)));
}

} // namespace

Node& attention(Decomposer& out, const AttentionInputs& inputs, bool in_backward) {
  using A = AttentionArgument;
  Node node{.op = Op::attention};
  for (const Tensor& x : {inputs.q, inputs.k, inputs.v, inputs.mask})
    node.arguments.push_back(node.refer(x.value()));
  node.arguments.insert(node.arguments.end(), {inputs.dropout, inputs.causal, inputs.scale});
  node.arguments.resize(A::count);
  Tensor q = inputs.q;
  if (inputs.dropout > 0) {
    auto [seed, stream] = out.random_stream(q.device(), in_backward);
    node.arguments[A::seed] = node.refer(seed);
    node.arguments[A::stream] = stream;
  }
  Type lse{.dtype = DType::f32, .device = q.device(), .sizes = pick(q.sizes(), {0, 1, 2})};
  return out.add(std::move(node), {heads_type(q.value()), dense(lse)});
}

Node& attention_backward(Builder& out, Node& forward, Tensor gradient) {
  Node node{
      .op = Op::attention_backward, .operands = forward.operands, .arguments = forward.arguments};
  for (Value* more : {gradient.value(), &forward.results[0], &forward.results[1]})
    node.arguments.push_back(node.refer(more));
  return out.add(std::move(node), {heads_type(forward.value(0)), heads_type(forward.value(1)),
                                   heads_type(forward.value(2))});
}

void add_matmul(OperatorTable& t) {
  t.add("mm.default bmm.default", [](const Call& c) { return matmul_of(c, 0); });
  t.add("addmm.default", matmul_with_bias);
  t.add("hotpass.attention", attention_of);
  t.add("hotpass.attention_backward", attention_backward_of);
}

} // namespace hotpass
