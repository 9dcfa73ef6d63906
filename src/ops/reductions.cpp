#include "ops/reductions.h"

#include "ops/table.h"

namespace hotpass {
namespace {

/// The first argument in the dtype that a reduction to the first result works in.
Tensor summand(const Call& c) { return c.as(0, c.out().dtype).to(accumulator(c.out().dtype)); }

Order all_axes(const Call& c) { return row_major(c.tensor(0).rank()); }
Order given_axes(const Call& c, size_t k = 1) {
  c.ignore({k + 1}); // keepdim
  return c.axes(k, c.tensor(0).rank());
}

/// The extreme and its row-major position: the first of equals, or the first NaN.
Results extreme(Math math, Tensor x, const Order& axes) {
  Tensor best = x.reduce(math, axes);
  Shape sizes = pick(x.sizes(), axes);
  Tensor position = x.formula(dot(pick(coordinates(x.sizes()), axes), dense_strides(sizes)));
  Tensor found = is_float(x.dtype()) ? eq(x, best) | is_nan(x) : eq(x, best);
  return {best, where(found, position, position.number(product(sizes))).reduce(Math::min, axes)};
}

Decomposition variance(bool root, bool with_mean) {
  return [=](const Call& c) -> Results {
    c.ignore({3}); // keepdim
    Tensor x = c(0);
    auto [mean, squares] = moments(x, given_axes(c));
    Tensor result =
        squares / maximum(count(x, given_axes(c)) - (c.has(2) ? c(2) : x.number(1.0)), 0);
    if (root) result = sqrt(result);
    return with_mean ? Results{result, mean} : result;
  };
}

Tensor vector_norm(Tensor signed_x, double order, const Order& axes) {
  Tensor x = abs(signed_x);
  if (std::isinf(order)) return x.reduce(order > 0 ? Math::max : Math::min, axes);
  if (order == 0) return ne(x, 0).to(x.dtype()).sum(axes);
  if (order == 1 || product(pick(x.sizes(), axes)) == 1) return x.sum(axes);
  if (order == 2) return sqrt((signed_x * signed_x).sum(axes));
  return apply(Math::pow, {apply(Math::pow, {x, order}).sum(axes), 1 / order});
}

Tensor logsumexp(const Call& c) {
  Tensor peak = c(0).reduce(Math::max, given_axes(c));
  // Written as in softmax, so that the two share their sum.
  return where(eq(abs(peak), INFINITY), peak, log(exp(c(0) - peak).sum(given_axes(c))) + peak);
}

/// For `any` and `all`, an empty list of axes means none of them.
Decomposition quantifier(bool all) {
  return [=](const Call& c) {
    Order axes = given_axes(c);
    if (c.has(1) && c[1] == Argument(Shape{})) axes.clear();
    Tensor x = all ? logical_not(c.tensor(0)) : c.as(0, DType::boolean);
    Tensor any = x.to(DType::i32).reduce(Math::max, axes) > 0;
    return all ? logical_not(any) : any;
  };
}

} // namespace

void add_reductions(OperatorTable& t) {
  t.add("sum.default", [](const Call& c) { return summand(c).sum(all_axes(c)); });
  t.add("sum.dim_IntList", [](const Call& c) { return summand(c).sum(given_axes(c)); });
  t.add("mean.default", [](const Call& c) { return summand(c).mean(all_axes(c)); });
  t.add("mean.dim", [](const Call& c) { return summand(c).mean(given_axes(c)); });
  t.add("prod.default", [](const Call& c) { return summand(c).reduce(Math::mul, all_axes(c)); });
  t.add("prod.dim_int", [](const Call& c) { return summand(c).reduce(Math::mul, given_axes(c)); });
  t.add("nansum",
        [](const Call& c) { return where(is_nan(c.tensor(0)), 0, summand(c)).sum(given_axes(c)); });
  t.add("any.default any.dim any.dims", quantifier(false));
  t.add("all.default all.dim all.dims", quantifier(true));

  for (Math math : {Math::min, Math::max}) {
    t.add(str('a', math, ' ', math, ".default"),
          [=](const Call& c) { return c.tensor(0).reduce(math, given_axes(c)); });
    t.add(str(math, ".dim"),
          [=](const Call& c) { return extreme(math, c.tensor(0), given_axes(c)); });
    t.add(str("arg", math),
          [=](const Call& c) { return extreme(math, c.tensor(0), given_axes(c))[1]; });
  }
  t.add("aminmax", [](const Call& c) -> Results {
    return {c.tensor(0).reduce(Math::min, given_axes(c)),
            c.tensor(0).reduce(Math::max, given_axes(c))};
  });

  t.add("var.correction", variance(false, false));
  t.add("std.correction", variance(true, false));
  t.add("var_mean.correction", variance(false, true));
  t.add("std_mean.correction", variance(true, true));
  t.add("linalg_vector_norm",
        [](const Call& c) { return vector_norm(c(0), c.number(1), given_axes(c, 2)); });
  t.add("norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype",
        [](const Call& c) {
          bool has_axes = c.node.name.find("_dim") != std::string::npos;
          return vector_norm(c(0), c.has(1) ? c.number(1) : 2,
                             has_axes ? given_axes(c, 2) : all_axes(c));
        });
  t.add("dist", [](const Call& c) {
    Tensor gap = (c(0) - c(1)).to(c.out().dtype).widen();
    return vector_norm(gap, c.number(2), row_major(gap.rank()));
  });
  t.add("count_nonzero",
        [](const Call& c) { return c.as(0, DType::boolean).to(DType::i64).sum(given_axes(c)); });
  t.add("trace", [](const Call& c) {
    Shape length{min(c.tensor(0).size(0), c.tensor(0).size(1))};
    return summand(c).view(length, Shape(2, coordinates(length)[0])).sum({0});
  });
  t.add("logsumexp.default", logsumexp);
}

} // namespace hotpass
