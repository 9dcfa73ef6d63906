// Random draws, as functions of Philox's uniform numbers. python/hotpass/_runtime/draws.py restates
// each for the eager run of a double backward, and must take the same calls.

#include <numbers>

#include "ops/table.h"

namespace hotpass {
namespace {

/// Uniform numbers have 23 bits, which is too coarse for f64.
Tensor draw(const Call& c) {
  if (c.out().dtype == DType::f64) refuse("it draws in float64");
  return c.uniform(c.out().sizes);
}

Tensor draw_real(const Call& c) {
  if (!is_float(c.out().dtype)) refuse("it is not over floats");
  return draw(c);
}

/// In (0, 1), for a logarithm.
Tensor draw_positive(const Call& c) { return draw_real(c) + 0x1p-24; }

Tensor setting(const Call& c, size_t k) { return c.as(k, DType::f32); }

Decomposition bernoulli(size_t k) {
  return [=](const Call& c) {
    Tensor p = setting(c, k);
    return draw(c) < p.require((p >= 0) & (p <= 1), "a probability is not between 0 and 1");
  };
}

/// A number that rounds up to the end of the range becomes its start, as in eager on a GPU.
Tensor uniform_between(const Call& c, Tensor from, Tensor to) {
  DType dtype = c.out().dtype;
  Tensor x =
      (from + draw_real(c) * (to - from).require(from <= to, "the range is empty")).to(dtype);
  return where(x < to.to(dtype), x, from.to(dtype));
}

/// By the Box-Muller transform.
Tensor standard_normal(const Call& c) {
  Tensor radius = sqrt(-2 * log(draw_positive(c)));
  return radius * apply(Math::cos, {draw_real(c) * (2 * std::numbers::pi)});
}

} // namespace

void add_random(OperatorTable& t) {
  t.add("bernoulli.default", bernoulli(0));
  t.add("bernoulli.p bernoulli.Tensor", bernoulli(1));
  t.add("rand.default rand_like.default", [](const Call& c) {
    return uniform_between(c, c.scalar(0.0, DType::f32), c.scalar(1.0, DType::f32));
  });
  t.add("uniform.default",
        [](const Call& c) { return uniform_between(c, setting(c, 1), setting(c, 2)); });
  t.add("randn.default randn_like.default", standard_normal);
  t.add("normal_functional.default", [](const Call& c) {
    Tensor deviation = setting(c, 2);
    return standard_normal(c) * deviation.require(deviation >= 0, "the deviation is negative") +
           setting(c, 1);
  });
  t.add("exponential.default", [](const Call& c) {
    Tensor rate = setting(c, 1);
    return -log(draw_positive(c)) / rate.require(rate > 0, "the rate is not positive");
  });
}

} // namespace hotpass
