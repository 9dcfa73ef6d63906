// Softmax and the norms, with their gradients.

#include "ops/losses.h"
#include "ops/reductions.h"
#include "ops/table.h"

namespace hotpass {
namespace {

/// Argument `k` in the precision of the call's first tensor, whatever dtype it is stored in.
Tensor wide(const Call& c, size_t k) { return c.as(k, widened(c.tensor(0).dtype())); }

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
  Tensor gradient = wide(c, 0);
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
  return gradient - exp(wide(c, 1)) * total;
}

/// The gradient of `normal = (x - mean) * scale` for `x`, where mean and scale come from `axes`.
Tensor normalized_gradient(Tensor gradient, Tensor normal, Tensor scale, const Order& axes,
                           bool centered) {
  Tensor rest = centered ? gradient - gradient.mean(axes) : gradient;
  return (rest - normal * (gradient * normal).mean(axes)) * scale;
}

/// `x * weight + bias` from arguments `k` and `k + 1`, each of which `lay` gives its axes.
template <class Lay> Tensor affine(const Call& c, Tensor x, size_t k, const Lay& lay) {
  if (c.has(k)) x = x * lay(wide(c, k));
  return c.has(k + 1) ? x + lay(wide(c, k + 1)) : x;
}

Results layer_norm(const Call& c) {
  Tensor x = wide(c, 0);
  Order axes = last_axes(x.rank(), c[1].shape().size());
  auto [mean, squares] = moments(x, axes);
  Tensor scale = rsqrt(squares / count(x, axes) + wide(c, 4));
  return {affine(c, (x - mean) * scale, 2, std::identity()), mean, scale};
}

Results layer_norm_backward(const Call& c) {
  Tensor gradient = wide(c, 0);
  Order axes = last_axes(gradient.rank(), c[2].shape().size());
  Order rows = other_axes(gradient.rank(), axes);
  Tensor normal = (wide(c, 1) - wide(c, 3)) * wide(c, 4);
  Tensor weighted = c.has(5) ? gradient * wide(c, 5) : gradient;
  return {normalized_gradient(weighted, normal, wide(c, 4), axes, true),
          (gradient * normal).sum(rows), gradient.sum(rows)};
}

Results rms_norm(const Call& c) {
  Tensor x = wide(c, 0);
  Tensor epsilon = c.has(3) ? wide(c, 3) : x.number(x.dtype() == DType::f64 ? 0x1p-52 : 0x1p-23);
  Tensor scale = rsqrt((x * x).mean(last_axes(x.rank(), c[1].shape().size())) + epsilon);
  return {c.has(2) ? x * scale * wide(c, 2) : x * scale, scale};
}

Results rms_norm_backward(const Call& c) {
  Tensor gradient = wide(c, 0);
  Order axes = last_axes(gradient.rank(), c[2].shape().size());
  Tensor normal = wide(c, 1) * wide(c, 3);
  Tensor weighted = c.has(4) ? gradient * wide(c, 4) : gradient;
  return {normalized_gradient(weighted, normal, wide(c, 3), axes, false),
          (gradient * normal).sum(other_axes(gradient.rank(), axes))};
}

/// The axes of argument `k` but the one that the last argument names.
Order weight_norm_axes(const Call& c, size_t k) {
  int rank = c.tensor(k).rank();
  return other_axes(rank, {c.axis(c.node.arguments.size() - 1, rank)});
}

Results weight_norm(const Call& c) {
  Tensor v = wide(c, 0);
  Tensor norm = sqrt((v * v).sum(weight_norm_axes(c, 0)));
  return {v * (wide(c, 1).reshape(norm.sizes()) / norm), norm.reshape(c.out(1).sizes)};
}

Results weight_norm_backward(const Call& c) {
  Tensor along = (wide(c, 0) * wide(c, 1)).sum(weight_norm_axes(c, 1));
  Tensor norm = wide(c, 3).reshape(along.sizes());
  Tensor scale = wide(c, 2).reshape(along.sizes()) / norm;
  return {scale * (wide(c, 0) - wide(c, 1) * (along / (norm * norm))),
          (along / norm).reshape(c.out(1).sizes)};
}

/// Group norm works on [batch, group, channel within the group, position]. `k` is the position of
/// the arguments N, C, HxW and group.
struct Groups {
  Groups(const Call& c, size_t k)
      : sizes{c.size(k), c.size(k + 3), c.size(k + 1) / c.size(k + 3), c.size(k + 2)} {}
  Tensor channels(Tensor v) const { return v.reshape({sizes[1], sizes[2], 1}); }
  Tensor statistics(Tensor v) const { return v.reshape({sizes[0], sizes[1], 1, 1}); }
  Shape sizes;
  Order axes{2, 3};
};

Results group_norm(const Call& c) {
  Groups groups(c, 3);
  Tensor x = wide(c, 0).reshape(groups.sizes);
  auto [mean, squares] = moments(x, groups.axes);
  Tensor scale = rsqrt(squares / count(x, groups.axes) + wide(c, 7));
  Tensor y = affine(c, (x - mean) * scale, 1, [&](Tensor v) { return groups.channels(v); });
  return {y.reshape(c.out().sizes), mean, scale};
}

Results group_norm_backward(const Call& c) {
  Groups groups(c, 5);
  Tensor gradient = wide(c, 0).reshape(groups.sizes);
  Tensor scale = groups.statistics(wide(c, 3));
  Tensor normal = (wide(c, 1).reshape(groups.sizes) - groups.statistics(wide(c, 2))) * scale;
  Tensor weighted = c.has(4) ? gradient * groups.channels(wide(c, 4)) : gradient;
  return {
      normalized_gradient(weighted, normal, scale, groups.axes, true).reshape(c.tensor(1).sizes()),
      (gradient * normal).sum({0, 3}), gradient.sum({0, 3})};
}

/// The results of `_native_batch_norm_legit_functional`. The running statistics are arguments 3
/// and 4, if there are any; momentum and epsilon come last.
Results batch_norm(const Call& c, bool training, bool tracks) {
  Tensor x = wide(c, 0);
  size_t last = c.node.arguments.size() - 1;
  Tensor momentum = wide(c, last - 1);
  auto channels = [&](Tensor v) { return v.along(1, x.rank()); };
  Order axes = other_axes(x.rank(), {1});
  Tensor mean = tracks ? channels(wide(c, 3)) : Tensor();
  Tensor variance = tracks ? channels(wide(c, 4)) : Tensor();
  Results running;
  if (tracks) running = {mean, variance};
  if (training) {
    Moments batch = moments(x, axes);
    if (tracks) {
      running = {momentum * batch.mean + (1 - momentum) * mean,
                 momentum * (batch.squares / (count(x, axes) - 1)) + (1 - momentum) * variance};
    }
    mean = batch.mean;
    variance = batch.squares / count(x, axes);
  }
  Tensor scale = rsqrt(variance + wide(c, last));
  Results results{affine(c, (x - mean) * scale, 1, channels), mean, scale};
  results.insert(results.end(), running.begin(), running.end());
  results.resize(c.node.results.size());
  return results;
}

Results batch_norm_backward(const Call& c) {
  Tensor gradient = wide(c, 0);
  auto channels = [&](size_t k) { return wide(c, k).along(1, gradient.rank()); };
  Order axes = other_axes(gradient.rank(), {1});
  bool training = c.flag(7);
  Tensor epsilon = wide(c, 8);
  Tensor scale = training ? channels(6) : rsqrt(channels(4) + epsilon);
  Tensor normal = (wide(c, 1) - channels(training ? 5 : 3)) * scale;
  if (c.has(2)) scale = scale * channels(2);
  return {training ? normalized_gradient(gradient, normal, scale, axes, true) : gradient * scale,
          (gradient * normal).sum(axes), gradient.sum(axes)};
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
    return wide(c, 1) * (wide(c, 0) - (wide(c, 0) * wide(c, 1)).sum(c.axes(2, c.out().rank())));
  });
  t.add("_log_softmax_backward_data", log_softmax_backward);

  t.add("native_layer_norm", layer_norm);
  t.add("native_layer_norm_backward", layer_norm_backward);
  t.add("_fused_rms_norm", rms_norm);
  t.add("_fused_rms_norm_backward", rms_norm_backward);
  t.add("_weight_norm_interface", weight_norm);
  t.add("_weight_norm_interface_backward", weight_norm_backward);
  t.add("native_group_norm", group_norm);
  t.add("native_group_norm_backward", group_norm_backward);
  t.add("_native_batch_norm_legit_functional",
        [](const Call& c) { return batch_norm(c, c.flag(5), true); });
  t.add("_native_batch_norm_legit_no_training",
        [](const Call& c) { return batch_norm(c, false, true); });
  t.add("_native_batch_norm_legit.no_stats", [](const Call& c) {
    if (!c.flag(3)) refuse("it has no statistics to normalize by");
    return batch_norm(c, true, false);
  });
  t.add("_batch_norm_with_update_functional", [](const Call& c) {
    Results results = batch_norm(c, true, true);
    results.insert(results.begin() + 3, c.scalar(int64_t{0}, DType::u8)); // Room for cuDNN.
    results.pop_back();
    return results;
  });
  t.add("native_batch_norm_backward batch_norm_backward", batch_norm_backward);
}

} // namespace hotpass
