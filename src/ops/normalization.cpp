// Softmax and the norms that work along rows, with their gradients.

#include "ops/losses.h"
#include "ops/reductions.h"
#include "ops/table.h"

namespace hotpass {
namespace {

Order last_axes(int rank, size_t count) {
  Order axes = row_major(rank);
  axes.erase(axes.begin(), axes.end() - static_cast<int>(count));
  return axes;
}

Order other_axes(int rank, const Order& axes) {
  Order others = row_major(rank);
  std::erase_if(others,
                [&](int k) { return std::find(axes.begin(), axes.end(), k) != axes.end(); });
  return others;
}

struct Softmax {
  Softmax(Tensor x, const Order& axes)
      : peak(x.reduce(Math::max, axes)), shifted(x - peak), total(exp(shifted).sum(axes)) {}
  Tensor probabilities() const { return exp(shifted) * (1 / total); }
  Tensor peak, shifted, total;
};

Softmax softmax_of(const Call& c) {
  c.ignore({2}); // half_to_float
  return {c(0), c.axes(1, c.out().rank())};
}

Tensor log_softmax_backward(const Call& c) {
  Order axes = c.axes(2, c.out().rank());
  Tensor gradient = c.wide(0);
  Tensor total = gradient.sum(axes);
  // The gradient of a negative log-likelihood has one entry in each row, so its sum is known, and
  // cross-entropy goes backward in a single pass over the logits.
  // Autocast may put a cast between the two.
  auto loss = c.producer(0, "aten._to_copy.default")
                  .value_or(c)
                  .producer(0, "aten.nll_loss_backward.default");
  if (loss && axes == Order{1} && loss->device() == c.device()) {
    total = nll_row_gradient(*loss).to(c.tensor(0).dtype()).widen().unsqueeze(1);
  }
  return gradient - exp(c.wide(1)) * total;
}

/// The gradient of `normal = (x - mean) * scale` for `x`, where mean and scale come from `axes`.
Tensor normalized_gradient(Tensor gradient, Tensor normal, Tensor scale, const Order& axes,
                           bool centered) {
  Tensor rest = centered ? gradient - gradient.mean(axes) : gradient;
  return (rest - normal * (gradient * normal).mean(axes)) * scale;
}

Results layer_norm(const Call& c) {
  Tensor x = c.wide(0);
  Order axes = last_axes(x.rank(), c[1].shape().size());
  auto [mean, squares] = moments(x, axes);
  Tensor scale = rsqrt(squares / count(x, axes) + c.wide(4));
  Tensor y = (x - mean) * scale;
  if (c.has(2)) y = y * c.wide(2);
  return {c.has(3) ? y + c.wide(3) : y, mean, scale};
}

Results layer_norm_backward(const Call& c) {
  Tensor gradient = c.wide(0);
  Order axes = last_axes(gradient.rank(), c[2].shape().size());
  Order rows = other_axes(gradient.rank(), axes);
  Tensor normal = (c.wide(1) - c.wide(3)) * c.wide(4);
  Tensor weighted = c.has(5) ? gradient * c.wide(5) : gradient;
  return {normalized_gradient(weighted, normal, c.wide(4), axes, true),
          (gradient * normal).sum(rows), gradient.sum(rows)};
}

Results rms_norm(const Call& c) {
  Tensor x = c.wide(0);
  Tensor epsilon = c.has(3) ? c.wide(3) : x.number(x.dtype() == DType::f64 ? 0x1p-52 : 0x1p-23);
  Tensor scale = rsqrt((x * x).mean(last_axes(x.rank(), c[1].shape().size())) + epsilon);
  return {c.has(2) ? x * scale * c.wide(2) : x * scale, scale};
}

Results rms_norm_backward(const Call& c) {
  Tensor gradient = c.wide(0);
  Order axes = last_axes(gradient.rank(), c[2].shape().size());
  Tensor normal = c.wide(1) * c.wide(3);
  Tensor weighted = c.has(4) ? gradient * c.wide(4) : gradient;
  return {normalized_gradient(weighted, normal, c.wide(3), axes, false),
          (gradient * normal).sum(other_axes(gradient.rank(), axes))};
}

/// The axes of argument `k` but the one that the last argument names.
Order weight_norm_axes(const Call& c, size_t k) {
  int rank = c.tensor(k).rank();
  return other_axes(rank, {c.axis(c.node.arguments.size() - 1, rank)});
}

Results weight_norm(const Call& c) {
  Tensor v = c.wide(0);
  Tensor norm = sqrt((v * v).sum(weight_norm_axes(c, 0)));
  return {v * (c.wide(1).reshape(norm.sizes()) / norm), norm.reshape(c.out(1).sizes)};
}

Results weight_norm_backward(const Call& c) {
  Tensor along = (c.wide(0) * c.wide(1)).sum(weight_norm_axes(c, 1));
  Tensor norm = c.wide(3).reshape(along.sizes());
  Tensor scale = c.wide(2).reshape(along.sizes()) / norm;
  return {scale * (c.wide(0) - c.wide(1) * (along / (norm * norm))),
          (along / norm).reshape(c.out(1).sizes)};
}

} // namespace

void add_normalization(OperatorTable& t) {
  t.add("_softmax", [](const Call& c) { return softmax_of(c).probabilities(); });
  t.add("_safe_softmax", [](const Call& c) {
    Softmax softmax = softmax_of(c);
    return where(eq(softmax.peak, -INFINITY), 0, softmax.probabilities());
  });
  t.add("_log_softmax", [](const Call& c) {
    Softmax softmax = softmax_of(c);
    return softmax.shifted - log(softmax.total);
  });
  t.add("_softmax_backward_data", [](const Call& c) {
    return c.wide(1) * (c.wide(0) - (c.wide(0) * c.wide(1)).sum(c.axes(2, c.out().rank())));
  });
  t.add("_log_softmax_backward_data", log_softmax_backward);

  t.add("native_layer_norm", layer_norm);
  t.add("native_layer_norm_backward", layer_norm_backward);
  t.add("_fused_rms_norm", rms_norm);
  t.add("_fused_rms_norm_backward", rms_norm_backward);
  t.add("_weight_norm_interface", weight_norm);
  t.add("_weight_norm_interface_backward", weight_norm_backward);
}

} // namespace hotpass
