// Batch norm and group norm. Their statistics span more elements than registers hold, so each
// direction reads its tensors twice: once for all its sums, and once to apply a few stored numbers
// for each channel.

#include "ops/image_norms.h"

#include "ops/table.h"

namespace hotpass {
namespace {

/// The elements that share a mean. Batch norm has a statistic for each channel. Group norm has one
/// for each sample and channel, repeated within a group, so both are laid out like the input's
/// leading axes and the input is never reshaped. It may then have any layout.
class Population {
public:
  static Population of_batch(Tensor x) { return {x, 0}; }
  static Population of_groups(Tensor x, Expr groups) { return {x, groups}; }

  /// The sums over each channel's part of the population. They are the only large reductions.
  Tensor channel_sums(Tensor x) const { return x.sum(axes_); }
  /// The population's mean, from those sums.
  Tensor mean(Tensor sums) const {
    if (groups_ == 0) return sums / sums.number(count());
    Shape sizes{sizes_[0], groups_, sizes_[1] / groups_};
    return sums.reshape(sizes).sum({2}).broadcast(sizes).reshape(sums.sizes()) /
           sums.number(count());
  }
  Expr count() const {
    return product(pick(sizes_, axes_)) * (groups_ == 0 ? 1 : sizes_[1] / groups_);
  }

  /// Between a statistic as it is used here and as group norm returns it, [sample, group].
  Tensor for_each_group(Tensor statistic) const {
    return statistic.reshape({sizes_[0], sizes_[1]}).slice(1, 0, groups_, sizes_[1] / groups_);
  }
  Tensor for_each_channel(Tensor statistic) const {
    Shape sizes = sizes_;
    for (int axis : axes_) sizes[axis] = 1;
    Shape at = coordinates(sizes);
    return statistic.view(sizes, {at[0], at[1] / (sizes_[1] / groups_)}).stored();
  }

private:
  Population(Tensor x, Expr groups)
      : sizes_(x.sizes()), axes_(row_major(x.rank())), groups_(groups) {
    if (x.rank() < 2) refuse("it has no channels");
    axes_.erase(axes_.begin() + (groups == 0 ? 1 : 0), axes_.begin() + 2);
  }

  Shape sizes_;
  Order axes_;
  Expr groups_; ///< 0 for batch norm.
};

/// A vector with one number for each channel, or null.
Tensor per_channel(const Call& c, size_t k) {
  if (!c.has(k)) return {};
  Tensor x = c.tensor(0);
  c.expect_sizes({c.tensor(k).numel()}, {x.size(1)});
  return c.wide(k).along(1, x.rank());
}

struct Statistics {
  Tensor mean, variance;
};

/// In one pass where f64 is fast. `mean(x * x) - mean(x)^2` loses (mean / deviation)^2 times 2^-53
/// of the variance. For any data that f32 can hold, that is less than rounding the mean to f32
/// loses.
Statistics statistics_of(const Call& c, const Population& population) {
  Tensor x = c.wide(0);
  auto mean_of = [&](Tensor terms) { return population.mean(population.channel_sums(terms)); };
  if (x.dtype() == DType::f64 || !c.decomposer.options.target(x.device()).has_fast_f64()) {
    Tensor mean = mean_of(x).stored();
    return {mean, mean_of((x - mean) * (x - mean))};
  }
  Tensor exact = x.to(DType::f64);
  Tensor mean = mean_of(exact);
  Tensor rounded = mean.to(x.dtype()).stored();
  // About the rounded mean, as two passes give it. One kernel then makes both statistics.
  Tensor error = mean - rounded.to(DType::f64);
  Tensor variance = maximum(mean_of(exact * exact) - mean * mean, 0) + error * error;
  return {rounded, variance.to(x.dtype())};
}

/// The reciprocal deviation. Epsilon is the last argument of every norm.
Tensor rstd_of(const Call& c, Tensor variance) {
  return rsqrt(variance + c.wide(c.node.arguments.size() - 1)).stored();
}

/// The norm that gave the mean and the reciprocal deviation that are arguments `k` and `k + 1`.
/// Backward takes them from there, before any rounding to 16 bits, and shares forward's buffers.
std::optional<Call> forward_of(const Call& c, size_t k) {
  std::optional<Call> forward = norm_behind(c, k);
  std::optional<Call> other = norm_behind(c, k + 1);
  return forward && other && &forward->node == &other->node ? forward : std::nullopt;
}

/// `rstd * weight`.
Tensor scale_of(Tensor rstd, Tensor weight) { return weight ? (rstd * weight).stored() : rstd; }

/// Arguments 1 and 2 are the weight and the bias.
Tensor normalize(const Call& c, Tensor mean, Tensor rstd) {
  Tensor centered = c.wide(0) - mean;
  Tensor scale = scale_of(rstd, per_channel(c, 1));
  return c.has(2) ? apply(Math::fma, {centered, scale, per_channel(c, 2)}) : centered * scale;
}

/// The gradients for the input, the weight and the bias. Arguments 0 and 1 are the output's
/// gradient and the input. Unless `is_training`, the statistics do not depend on the input.
Results norm_gradients(const Call& c, const Population& population, Tensor mean, Tensor rstd,
                       Tensor weight, bool is_training) {
  Tensor g = c.wide(0);
  Tensor centered = c.wide(1) - mean;
  Tensor sums = population.channel_sums(g);
  Tensor along = population.channel_sums(g * centered) * rstd;
  Tensor scale = scale_of(rstd, weight);
  if (!is_training) return {g * scale, along, sums};
  auto weighted_mean = [&](Tensor v) { return population.mean(weight ? v * weight : v); };
  Tensor slope = (-weighted_mean(along) * rstd * rstd).stored();
  Tensor shift = (-weighted_mean(sums) * rstd).stored();
  return {apply(Math::fma, {centered, slope, apply(Math::fma, {g, scale, shift})}), along.sum({0}),
          sums.sum({0})};
}

/// The results of `_native_batch_norm_legit_functional`. The running statistics are arguments 3
/// and 4, if there are any; momentum and epsilon come last.
Results batch_norm(const Call& c, bool is_training, bool tracks) {
  Tensor x = c.tensor(0);
  Population population = Population::of_batch(x);
  size_t last = c.node.arguments.size() - 1;
  Tensor momentum = c.wide(last - 1);
  Statistics running = tracks ? Statistics{per_channel(c, 3), per_channel(c, 4)} : Statistics();
  Statistics used = is_training ? statistics_of(c, population) : running;
  if (!used.mean || !used.variance || (tracks && (!running.mean || !running.variance)))
    refuse("it has no statistics to normalize by");
  if (is_training && tracks) {
    Tensor count = momentum.number(population.count());
    running = {momentum * used.mean + (1 - momentum) * running.mean,
               momentum * (used.variance * (count / (count - 1))) +
                   (1 - momentum) * running.variance};
  }
  Tensor rstd = rstd_of(c, used.variance);
  Results results{normalize(c, used.mean, rstd), used.mean, rstd, running.mean, running.variance};
  results.resize(c.node.results.size());
  return results;
}

Results batch_norm_backward(const Call& c) {
  bool is_training = c.flag(7);
  Tensor epsilon = c.wide(8);
  Tensor mean = per_channel(c, is_training ? 5 : 3);
  Tensor rstd = per_channel(c, is_training ? 6 : 4);
  if (!mean || !rstd) refuse("it has no statistics to normalize by");
  Population population = Population::of_batch(c.tensor(0));
  if (auto forward = is_training ? forward_of(c, 5) : std::nullopt) {
    Statistics statistics = statistics_of(*forward, Population::of_batch(forward->tensor(0)));
    mean = statistics.mean;
    rstd = rstd_of(*forward, statistics.variance);
  }
  if (!is_training) rstd = rsqrt(rstd + epsilon).stored();
  return norm_gradients(c, population, mean, rstd, per_channel(c, 2), is_training);
}

/// `k` is the position of the arguments N, C, HxW and group.
Population groups_of(const Call& c, size_t k) {
  Tensor x = c.tensor(0);
  if (x.rank() < 2 || c.size(k + 3) == 0) refuse("it has no channels");
  c.expect_sizes({x.size(0), x.size(1), x.size(1) % c.size(k + 3)}, {c.size(k), c.size(k + 1), 0});
  return Population::of_groups(x, c.size(k + 3));
}

/// The mean and the reciprocal deviation of a call of group norm, for each sample and channel.
std::pair<Tensor, Tensor> group_statistics(const Call& c) {
  auto [mean, variance] = statistics_of(c, groups_of(c, 3));
  return {mean, rstd_of(c, variance)};
}

Results group_norm(const Call& c) {
  Population population = groups_of(c, 3);
  auto [mean, rstd] = group_statistics(c);
  return {normalize(c, mean, rstd), population.for_each_group(mean),
          population.for_each_group(rstd)};
}

Results group_norm_backward(const Call& c) {
  Population population = groups_of(c, 5);
  auto forward = forward_of(c, 2);
  auto given = [&](size_t k) { return population.for_each_channel(c.wide(k)); };
  auto [mean, rstd] = forward ? group_statistics(*forward) : std::pair(given(2), given(3));
  return norm_gradients(c, population, mean, rstd, per_channel(c, 4), true);
}

} // namespace

std::optional<Call> norm_behind(const Call& c, size_t k) {
  for (const char* name :
       {"aten._native_batch_norm_legit_functional.default",
        "aten._native_batch_norm_legit.no_stats", "aten._batch_norm_with_update_functional.default",
        "aten.native_group_norm.default"}) {
    if (auto norm = c.producer(k, name)) return norm;
  }
  return std::nullopt;
}

void add_image_norms(OperatorTable& t) {
  t.add("native_group_norm", group_norm);
  t.add("native_group_norm_backward", group_norm_backward);
  t.add("_native_batch_norm_legit_functional",
        [](const Call& c) { return batch_norm(c, c.flag(5), true); });
  t.add("_native_batch_norm_legit_no_training",
        [](const Call& c) { return batch_norm(c, false, true); });
  t.add("_native_batch_norm_legit.no_stats",
        [](const Call& c) { return batch_norm(c, c.flag(3), false); });
  t.add("_batch_norm_with_update_functional", [](const Call& c) {
    Results results = batch_norm(c, true, true);
    results.insert(results.begin() + 3, c.scalar(int64_t{0}, DType::u8)); // Room for cuDNN.
    results.pop_back();
    return results;
  });
  t.add("native_batch_norm_backward batch_norm_backward", batch_norm_backward);
}

} // namespace hotpass
