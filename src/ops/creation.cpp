// Operators that make tensors from numbers, and copies.

#include "ops/table.h"

namespace hotpass {
namespace {

Decomposition filled_from(size_t position) {
  return [=](const Call& c) { return c.as(position, c.out().dtype); };
}

/// `start` and `step` are positions of arguments, or negative for the defaults 0 and 1.
Decomposition arange(int start, int step) {
  return [=](const Call& c) {
    // Torch works in f64 on a CPU and in the result's own precision on a GPU. Where every term is
    // an integer, both are exact, and so is i64.
    c.ignore({start < 0 ? 0U : 1U}); // The end only gives the size.
    auto is_whole = [&](int k) { return k < 0 || c[k].get<Expr>() != nullptr; };
    DType real = c.device().is_cuda() ? c.compute() : DType::f64;
    DType dtype = (is_whole(start) && is_whole(step)) || !is_float(c.compute()) ? DType::i64 : real;
    Tensor result = c.zeros().position(0).to(dtype);
    if (step >= 0) result = result * c.as(step, dtype);
    return start >= 0 ? c.as(start, dtype) + result : result;
  };
}

/// Each half counts from its own end, so that both ends are exact.
Tensor linspace(const Call& c) {
  if (!is_float(c.compute())) refuse("devices differ in how they round it");
  Tensor position = c.zeros().position(0);
  Expr steps = c.out().sizes[0];
  Tensor start = c.as(0, c.out().dtype).widen();
  Tensor end = c.as(1, c.out().dtype).widen();
  Tensor step = (end - start) / start.number(max(steps - 1, 1));
  return where(position < position.number(max(steps / 2, 1)),
               start + step * position.to(c.compute()),
               end - step * (position.number(steps - 1) - position).to(c.compute()));
}

/// The value, unless all of the gradients are absent.
Tensor tie(const Call& c) {
  Value* value = c.tensor(0).value();
  Type type = value->type;
  type.strides.clear();
  type.offset = 0;
  Value* result = c.decomposer.single({.op = Op::absent}, type);
  for (Tensor gradient : c.tensors(1)) {
    result = c.decomposer.single({.op = Op::either, .operands = {gradient.value(), result, value}},
                                 type, value);
  }
  return {c.decomposer, result};
}

} // namespace

void add_creation(OperatorTable& t) {
  // What an empty tensor holds is up to us.
  t.add("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided "
        "new_empty_strided empty_permuted",
        [](const Call& c) { return c.zeros(); });
  t.add("ones ones_like new_ones", [](const Call& c) { return c.full(int64_t{1}, c.out().dtype); });
  t.add("scalar_tensor", filled_from(0));
  t.add("full full_like fill", filled_from(1));
  t.add("new_full", filled_from(2));
  t.add("arange.default", arange(-1, -1));
  t.add("arange.start", arange(0, -1));
  t.add("arange.start_step", arange(0, 2));
  t.add("linspace.default", linspace);
  t.add("eye", [](const Call& c) { return eq(c.zeros().position(0), c.zeros().position(1)); });

  t.add("clone _to_copy prims.convert_element_type", [](const Call& c) {
    c.ignore({5}); // non_blocking, which means nothing within one device
    // Under `vmap`, a Python number is converted before it meets a 0-d tensor.
    return c.node.value(0) != nullptr ? c.tensor(0) : c.as(0, c.out().dtype);
  });
  t.add("copy", [](const Call& c) {
    c.ignore({2}); // non_blocking
    return c.tensor(1);
  });
  t.add("hotpass.tie", tie);
  t.add("_local_scalar_dense", [](const Call& c) { return c.tensor(0); });
}

} // namespace hotpass
