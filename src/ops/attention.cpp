// The operators that the front end traces attention as.

#include "ops/attention.h"

#include "ir/attention.h"
#include "ops/matmul.h"
#include "ops/table.h"

namespace hotpass {
namespace {

using D = DenseAttentionArgument;
using B = DenseAttentionBackwardArgument;

Type floats(Device device, const Shape& sizes) {
  return dense({.dtype = DType::f32, .device = device, .sizes = sizes});
}

Tensor heads(const Call& c, size_t k) {
  Tensor x = c.tensor(k);
  if (x.rank() != 4) refuse("its operands are not heads");
  return x;
}

Tensor optional(const Call& c, size_t k) { return c.has(k) ? c.tensor(k) : Tensor(); }

/// The first `count` results of `node`.
Results results_of(const Call& c, Node& node, size_t count) {
  Results results;
  for (size_t k = 0; k < count; ++k) results.emplace_back(c.decomposer, &node.results.at(k));
  return results;
}

Node& backward_of(const Call& c, Tensor lse, Tensor d_lse = {}) {
  Node& forward = *lse.value()->node;
  if (forward.op != Op::dense_attention) refuse("its forward is in another graph");
  return dense_attention_backward(c.decomposer, forward, c.tensor(0), d_lse);
}

Results attention(const Call& c) {
  const AttentionInputs inputs{heads(c, 0), heads(c, 1), heads(c, 2), optional(c, 3),
                               c.number(4), c.flag(5),   c.number(6)};
  const RandomStream stream =
      inputs.dropout > 0 ? c.decomposer.random_stream(c.node, inputs.q.device()) : RandomStream{};
  return results_of(c, dense_attention(c.decomposer, inputs, stream), 2);
}

Results flex_attention(const Call& c) {
  const AttentionInputs inputs{.q = heads(c, 3),
                               .k = heads(c, 4),
                               .v = heads(c, 1),
                               .mask = optional(c, 5),
                               .scores = heads(c, 2),
                               .modified = heads(c, 0),
                               .classes = optional(c, 6),
                               .is_flex = true};
  return results_of(c, dense_attention(c.decomposer, inputs), 3);
}

Results flex_attention_backward(const Call& c) {
  Node& node = backward_of(c, c.tensor(2), optional(c, 1));
  return {{c.decomposer, &node.results[B::d_modified]}, {c.decomposer, &node.results[B::d_v]}};
}

} // namespace

Type heads_type(const Type& like) {
  return dense({.dtype = like.dtype, .device = like.device, .sizes = like.sizes}, {0, 2, 1, 3});
}

Type heads_type(const Value* like, Expr width) {
  Type type = like->type;
  type.sizes[3] = width;
  const bool is_position_first =
      like->source_strides[0] != 0 && like->source_strides[2] > like->source_strides[0];
  return is_position_first ? dense(heads_type(type), {2, 0, 1, 3}) : heads_type(type);
}

Tensor matmul_heads(Tensor a, Tensor b) {
  auto flat = [](Tensor x) { return x.reshape({x.size(0) * x.size(1), x.size(2), x.size(3)}); };
  return matmul(flat(a), flat(b), {}, a.dtype())
      .reshape({a.size(0), a.size(1), a.size(2), b.size(3)});
}

Node& dense_attention(Builder& out, const AttentionInputs& in, RandomStream stream) {
  Node node{.op = Op::dense_attention};
  auto refer = [&](Tensor x) { return node.refer(x.value()); };
  node.arguments = {refer(in.q),        refer(in.k),       refer(in.v),     refer(in.mask),
                    in.dropout,         in.causal,         in.scale,        refer(in.scores),
                    refer(in.modified), refer(in.classes), refer(in.sinks), in.is_flex};
  node.arguments.resize(D::count);
  if (in.dropout > 0) {
    node.arguments[D::seed] = node.refer(stream.seed);
    node.arguments[D::stream] = stream.number;
  }
  const Type result = heads_type(in.q.value(), in.v.size(3));
  const Type rows = floats(result.device, pick(result.sizes, {0, 1, 2}));
  return out.add(std::move(node), {result, rows, rows});
}

Node& dense_attention_backward(Builder& out, Node& forward, Tensor gradient, Tensor d_lse) {
  Node node{.op = Op::dense_attention_backward};
  node.arguments = {node.refer(&forward.results[D::lse]), node.refer(gradient.value()),
                    node.refer(d_lse.value())};
  const Type &q = forward.value(D::q)->type, &k = forward.value(D::k)->type;
  const Type scores = dense({.dtype = widened(q.dtype),
                             .device = q.device,
                             .sizes = {q.sizes[0], q.sizes[1], q.sizes[2], k.sizes[2]}});
  return out.add(std::move(node),
                 {heads_type(q), heads_type(k), heads_type(forward.value(D::v)->type), scores});
}

Node& dense_scores_backward(Tensor d_scores, Tensor q, Tensor k) {
  Node node{.op = Op::dense_scores_backward};
  node.arguments = {node.refer(d_scores.value()), node.refer(q.value()), node.refer(k.value())};
  return q.builder().add(std::move(node),
                         {heads_type(q.value()->type), heads_type(k.value()->type)});
}

void add_attention(OperatorTable& t) {
  t.add("hotpass.attention", attention);
  t.add("hotpass.attention_backward",
        [](const Call& c) { return results_of(c, backward_of(c, c.tensor(6)), 3); });
  t.add("hotpass.biased_attention_backward",
        [](const Call& c) { return results_of(c, backward_of(c, c.tensor(6)), 4); });
  t.add("hotpass.scores", [](const Call& c) {
    return matmul_heads(heads(c, 0).widen(), heads(c, 1).widen().transpose(2, 3));
  });
  t.add("hotpass.scores_backward", [](const Call& c) {
    return results_of(c, dense_scores_backward(heads(c, 0), heads(c, 1), heads(c, 2)), 2);
  });
  t.add("hotpass.flex_attention", flex_attention);
  t.add("hotpass.flex_attention_backward", flex_attention_backward);
}

} // namespace hotpass
