// Activation functions and dropout, with their gradients.

#include <numbers>

#include "ops/image_norms.h"
#include "ops/table.h"

namespace hotpass {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

constexpr double kGeluCubic = 0.044715, kGeluSlope = 2 * sqrt2 * inv_sqrtpi;

/// With 16-bit data, a GPU's exact functions are slower than its memory, and hold up the tensor
/// cores in an epilogue. So there the activations take forms whose error is far below a rounding.
bool may_approximate(const Call& c) { return c.device().is_cuda() && is_half(c.out().dtype); }

/// Whether `x` is 16-bit data on a GPU that has only been widened and scaled, as capped logits are.
/// Its float32 digits then hold nothing that such a form would lose.
bool has_few_digits(Tensor x) {
  const Node& node = *window_of(x.value()).source->node;
  if (!x.device().is_cuda() || x.dtype() == DType::f64) return false;
  if (is_half(x.dtype())) return true;
  const bool scales = is_math(node, Math::mul) || is_math(node, Math::div);
  if (scales && constant_of(node.operands[0])) return has_few_digits(x.with(node.operands[1]));
  return (is_math(node, Math::convert) || (scales && constant_of(node.operands[1]))) &&
         has_few_digits(x.with(node.operands[0]));
}

/// exp(factor * x)
Tensor scaled_exp(const Call& c, double factor, Tensor x) {
  if (may_approximate(c)) return apply(Math::flushed_exp2, {x * (factor * std::numbers::log2e)});
  return exp(factor == -1 ? -x : factor * x);
}

Tensor logistic(const Call& c, Tensor x) { return apply(Math::recip, {1 + scaled_exp(c, -1, x)}); }

Tensor normal_cdf(const Call& c, Tensor x) {
  if (!may_approximate(c)) return 0.5 * (1 + apply(Math::erf, {x * (1 / sqrt2)}));
  // A fit to the logarithm of the tail for |x| up to 6, with a relative error of 4e-6; further out
  // it keeps falling.
  Tensor exponent = x.number(-1.88962622e-06);
  for (double coefficient : {6.26813999e-05, -0.000938867917, 0.00853946153, -0.0540206879,
                             -0.458409786, -1.1512692, -0.999994338}) {
    exponent = apply(Math::fma, {exponent, abs(x), coefficient});
  }
  Tensor tail = apply(Math::flushed_exp2, {exponent});
  return where(x < 0, tail, 1 - tail);
}

/// scale * (1 + coefficient * x^2)
Tensor linear_in_square(Tensor x, double scale, double coefficient) {
  return apply(Math::fma, {x * x, x.number(scale * coefficient), x.number(scale)});
}

/// (1 + tanh(u)) / 2, by which GELU's "tanh" form replaces the distribution.
Tensor tanh_cdf(Tensor x) {
  if (!has_few_digits(x))
    return 0.5 * (1 + tanh(sqrt2 * inv_sqrtpi * (x + kGeluCubic * (x * x * x))));
  const Tensor exponent = x * linear_in_square(x, -kGeluSlope * std::numbers::log2e, kGeluCubic);
  return apply(Math::recip, {1 + apply(Math::flushed_exp2, {exponent})});
}

Tensor gelu(const Call& c) {
  return c(0) * (c.text(1) == "tanh" ? tanh_cdf(c(0)) : normal_cdf(c, c(0)));
}

Tensor gelu_backward(const Call& c) {
  Tensor x = c(1);
  if (c.text(2) != "tanh") {
    Tensor density = scaled_exp(c, -0.5, x * x) * (inv_sqrtpi / sqrt2);
    return c(0) * apply(Math::fma, {x, density, normal_cdf(c, x)});
  }
  Tensor cdf = tanh_cdf(x);
  Tensor slope = linear_in_square(x, kGeluSlope, 3 * kGeluCubic);
  return c(0) * apply(Math::fma, {x * apply(Math::fma, {-cdf, cdf, cdf}), slope, cdf});
}

/// ReLU's gradient is given ReLU's result. Behind a norm that is one more tensor to read, since the
/// norm's own gradient reads the norm's input, from which the sign follows.
Tensor threshold_backward(const Call& c) {
  auto relu = c.producer(1, "aten.relu.default");
  bool follows_norm = relu && is_constant(c(2).value(), 0) && norm_behind(*relu, 0);
  Tensor x = follows_norm ? relu->as(0, c.compute()) : c(1);
  return where(x <= c(2), 0, c(0));
}

Tensor softplus(Tensor x) { return log1p(exp(x)); }

/// The two halves of a gated linear unit's input, which is argument `k`.
struct Gated {
  Gated(const Call& c, size_t k)
      : axis(c.axis(k + 1, c.out().rank())), value(c(k).slice(axis, 0, c(k).size(axis) / 2)),
        gate(sigmoid(c(k).slice(axis, value.size(axis), value.size(axis)))) {}
  int axis;
  Tensor value, gate;
};

Results dropout(const Call& c) {
  Tensor x = c(0);
  double kept = 1 - c.number(1);
  if (c.has(2) && !c.flag(2)) return {x, c.full(int64_t{1}, DType::boolean)};
  Tensor mask = c.uniform(x.sizes()) < kept;
  return {x * mask.to(x.dtype()) * (kept == 0 ? 0 : 1 / kept), mask};
}

} // namespace

void add_activations(OperatorTable& t) {
  t.add("relu", [](const Call& c) { return maximum(c(0), 0); });
  t.add("threshold", [](const Call& c) { return where(c(0) <= c(1), c(2), c(0)); });
  t.add("threshold_backward", threshold_backward);
  t.add("leaky_relu", [](const Call& c) { return where(c(0) > 0, c(0), c(0) * c(1)); });
  t.add("leaky_relu_backward", [](const Call& c) {
    // Given the result in place of the input, the sign only tells the two sides apart for a slope
    // >= 0.
    if (c.flag(3) && c.number(2) < 0) refuse("eager raises for a negative slope in place");
    return where(c(1) > 0, c(0), c(0) * c(2));
  });
  t.add("hardtanh_backward",
        [](const Call& c) { return where((c(1) <= c(2)) | (c(1) >= c(3)), 0, c(0)); });

  t.add("sigmoid", [](const Call& c) { return logistic(c, c(0)); });
  t.add("sigmoid_backward", [](const Call& c) { return c(0) * (1 - c(1)) * c(1); });
  t.add("tanh", [](const Call& c) {
    return apply(has_few_digits(c(0)) ? Math::rough_tanh : Math::tanh, {c(0)});
  });
  t.add("tanh_backward", [](const Call& c) { return c(0) * (1 - c(1) * c(1)); });
  t.add("silu", [](const Call& c) { return c(0) * logistic(c, c(0)); });
  t.add("silu_backward", [](const Call& c) {
    Tensor s = logistic(c, c(1));
    return c(0) * s * (1 + c(1) * (1 - s));
  });
  t.add("gelu", gelu);
  t.add("gelu_backward", gelu_backward);

  t.add("softplus", [](const Call& c) {
    return where(c(0) * c(1) > c(2), c(0), softplus(c(0) * c(1)) / c(1));
  });
  t.add("softplus_backward",
        [](const Call& c) { return where(c(1) * c(2) > c(3), c(0), c(0) * sigmoid(c(1) * c(2))); });
  t.add("mish", [](const Call& c) { return c(0) * tanh(softplus(c(0))); });
  t.add("mish_backward", [](const Call& c) {
    Tensor s = tanh(softplus(c(1)));
    return c(0) * (s + c(1) * sigmoid(c(1)) * (1 - s * s));
  });
  t.add("elu", [](const Call& c) {
    return where(c(0) > 0, c(0) * c(2), apply(Math::expm1, {c(0) * c(3)}) * (c(1) * c(2)));
  });
  t.add("elu_backward", [](const Call& c) {
    Tensor x = c(5);
    Tensor slope = c.flag(4) ? x + c(1) * c(2) : c(1) * c(2) * exp(x * c(3));
    return c(0) * where(x <= 0, c(3) * slope, c(2));
  });

  t.add("celu", [](const Call& c) {
    return where(c(0) > 0, c(0), apply(Math::expm1, {c(0) / c(1)}) * c(1));
  });
  t.add("_prelu_kernel", [](const Call& c) { return where(c(0) > 0, c(0), c(0) * c(1)); });
  t.add("_prelu_kernel_backward", [](const Call& c) -> Results {
    return {where(c(1) > 0, c(0), c(0) * c(2)), where(c(1) > 0, 0, c(0) * c(1))};
  });
  t.add("log_sigmoid_forward", [](const Call& c) -> Results {
    Tensor buffer = exp(-abs(c(0))); // ATen's gradient on a CPU reads it. On a GPU it is empty.
    return {minimum(c(0), 0) - log1p(buffer), c.out(1).numel() == 0 ? c(0).number(0.0) : buffer};
  });
  t.add("log_sigmoid_backward", [](const Call& c) { return c(0) * sigmoid(-c(1)); });
  t.add("glu", [](const Call& c) {
    Gated unit(c, 0);
    return unit.value * unit.gate;
  });
  t.add("glu_backward", [](const Call& c) {
    Gated unit(c, 1);
    Tensor passed = c(0) * unit.gate;
    return concatenate({passed, passed * unit.value * (1 - unit.gate)}, unit.axis);
  });

  // The threshold is rounded to the tensor's dtype.
  auto is_small = [](const Call& c, size_t k) {
    return abs(c.tensor(k)) <= c.as(k + 1, c.out().dtype);
  };
  t.add("hardshrink", [=](const Call& c) { return where(is_small(c, 0), 0, c(0)); });
  t.add("softshrink", [](const Call& c) { return c(0) - clamp(c(0), -c(1), c(1)); });
  t.add("hardshrink_backward softshrink_backward",
        [=](const Call& c) { return where(is_small(c, 1), 0, c(0)); });

  t.add("hardsigmoid", [](const Call& c) { return clamp(c(0) + 3, 0, 6) / 6; });
  t.add("hardsigmoid_backward", [](const Call& c) { return where(abs(c(1)) < 3, c(0) / 6, 0); });
  t.add("hardswish", [](const Call& c) { return c(0) * clamp(c(0) + 3, 0, 6) / 6; });
  t.add("hardswish_backward", [](const Call& c) {
    return where(c(1) <= -3, 0, where(c(1) < 3, c(0) * (c(1) / 3 + 0.5), c(0)));
  });

  t.add("native_dropout", dropout);
  t.add("native_dropout_backward", [](const Call& c) { return c(0) * c(1) * c(2); });
}

} // namespace hotpass
