// Running totals, and other scans.

#include "ops/scans.h"

#include "ir/scan.h"
#include "ir/verify.h"

namespace hotpass {
namespace {

using Tuple = std::span<const Tensor>;

std::vector<Value*> values_of(Tuple tensors) {
  std::vector<Value*> values;
  for (const Tensor& tensor : tensors) values.push_back(tensor.value());
  return values;
}

Results tensors_of(Builder& builder, const std::vector<Value*>& values) {
  Results tensors;
  for (Value* value : values) tensors.emplace_back(builder, value);
  return tensors;
}

Results scan_tuple(const Results& members, int axis, const CombinerBody& body) {
  Builder& builder = members[0].builder();
  const std::vector<Value*> values = values_of(members);
  return tensors_of(builder, scan(builder, values, axis, make_combiner(values, body)));
}

/// `both` gives the combination of an earlier pair and a later one.
Results scan_pair(const Results& members, int axis,
                  const std::function<Results(Tuple, Tuple)>& both) {
  return scan_tuple(members, axis, [&](Builder& builder, const std::vector<Value*>& parameters) {
    const Results all = tensors_of(builder, parameters);
    return values_of(both(Tuple(all).first(2), Tuple(all).last(2)));
  });
}

/// On a CPU, eager keeps a running value of f32 in f64.
DType running_dtype(const Call& c) {
  bool is_doubled = c.out().dtype == DType::f32 && !c.device().is_cuda();
  return is_doubled ? DType::f64 : accumulator(c.out().dtype);
}

Decomposition running_total(Math math) {
  return [=](const Call& c) {
    Tensor x = c.as(0, c.out().dtype).to(running_dtype(c));
    return x.at_least_1d().scan(math, c.axis(1, c.out().rank()));
  };
}

/// The extreme so far and its position: the last of equals, or the last NaN.
Decomposition running_extreme(Math math) {
  return [=](const Call& c) {
    const int axis = c.axis(1, c.out().rank());
    Tensor x = c.tensor(0).to(accumulator(c.out().dtype)).at_least_1d();
    return scan_pair({x, x.position(axis)}, axis, [&](Tuple a, Tuple b) -> Results {
      Tensor wins = (math == Math::max ? b[0] >= a[0] : b[0] <= a[0]) | is_nan(b[0]);
      return {where(wins, b[0], a[0]), where(wins, b[1], a[1])};
    });
  };
}

/// Keeps the largest element so far, and the sum of exp(x - largest).
Tensor logcumsumexp(const Call& c) {
  Tensor x = c(0).at_least_1d();
  Tensor ones = x.number(1.0).to(running_dtype(c)).broadcast(x.sizes());
  Results so_far = scan_pair({x, ones}, c.axis(1, c.out().rank()), [](Tuple a, Tuple b) -> Results {
    // Equal infinities have no difference.
    Tensor ratio = exp(where(eq(a[0], b[0]), 0, -abs(a[0] - b[0]))).to(a[1].dtype());
    Tensor rises = a[0] < b[0];
    return {maximum(a[0], b[0]), where(rises, b[1], a[1]) + where(rises, a[1], b[1]) * ratio};
  });
  return so_far[0] + log1p((so_far[1] - 1).to(x.dtype()));
}

} // namespace

Results associative_scan(const Call& call, const Graph& combiner) {
  if (!is_elementwise(combiner)) refuse("its combiner has an operator with no elementwise rule");
  Results members;
  for (size_t k = 0; k < call.node.results.size(); ++k) members.push_back(call.tensor(k));
  Results results = scan_tuple(members, 0, [&](Builder& builder, const auto& both) {
    return apply_elementwise(builder, combiner, both);
  });
  verify(*results[0].value()->node);
  return results;
}

void add_scans(OperatorTable& t) {
  t.add("cumsum.default", running_total(Math::add));
  t.add("cumprod.default", running_total(Math::mul));
  t.add("cummin.default", running_extreme(Math::min));
  t.add("cummax.default", running_extreme(Math::max));
  t.add("logcumsumexp.default _logcumsumexp.default", logcumsumexp);
}

} // namespace hotpass
