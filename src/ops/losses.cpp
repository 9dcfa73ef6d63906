// Loss functions, with their gradients.

#include "ops/losses.h"

#include "ops/indexing.h"
#include "ops/table.h"

namespace hotpass {
namespace {

enum class Reduction : uint8_t { none, mean, sum };

Reduction reduction(const Call& c, size_t k) { return static_cast<Reduction>(c[k].integer()); }

Tensor reduced(const Call& c, size_t k, Tensor losses) {
  Order all = row_major(losses.rank());
  return reduction(c, k) == Reduction::none   ? losses
         : reduction(c, k) == Reduction::mean ? losses.mean(all)
                                              : losses.sum(all);
}

/// The gradient for each term of a loss that `reduced` gave.
Tensor spread(const Call& c, size_t k) {
  return reduction(c, k) == Reduction::mean ? c(0) / c(0).number(c.out().numel()) : c(0);
}

/// Torch has checked that the sizes agree, but may have other symbols for them. With one spelling,
/// the work on a row fuses.
Tensor one_for_each_row(Tensor target, Tensor scores, int axis) {
  Shape sizes = scores.sizes();
  if (!sizes.empty()) sizes.erase(sizes.begin() + axis);
  return std::ssize(sizes) == target.rank() ? target.view(sizes, coordinates(sizes)) : target;
}

/// The arguments of a negative log-likelihood, from `self` at position `k` on.
struct Likelihood {
  Likelihood(const Call& c, size_t k)
      : scores(c.tensor(k)), axis(scores.rank() == 1 ? 0 : 1),
        target(one_for_each_row(c.as(k + 1, DType::i64), scores, axis)),
        counted(ne(target, target.number(c.size(k + 4)))), safe_target(where(counted, target, 0)),
        weight(counted.to(c.compute())) {
    if (!c.has(k + 2)) return;
    Places places(target.sizes());
    places.read(safe_target, scores.size(axis));
    weight = where(counted, places.gather(c(k + 2)), 0);
  }

  Tensor scores;
  int axis;
  Tensor target, counted, safe_target, weight;
};

Results nll_loss(const Call& c) {
  Likelihood loss(c, 0);
  Tensor picked =
      places_along(loss.scores, loss.axis, loss.safe_target.unsqueeze(loss.axis)).gather(c(0));
  Tensor terms = where(loss.counted, -picked.reshape(loss.target.sizes()) * loss.weight, 0);
  if (reduction(c, 3) == Reduction::none && loss.axis == 1) return {terms, terms.number(0.0)};
  Order all = row_major(terms.rank());
  Tensor total = loss.weight.sum(all);
  return {reduction(c, 3) == Reduction::mean ? terms.sum(all) / total : terms.sum(all), total};
}

Tensor nll_loss_backward(const Call& c) {
  Likelihood loss(c, 1);
  Tensor is_target = eq(loss.scores.position(loss.axis), loss.safe_target.unsqueeze(loss.axis));
  return where(is_target, nll_row_gradient(c).unsqueeze(loss.axis), 0);
}

} // namespace

Tensor nll_row_gradient(const Call& c) {
  Likelihood loss(c, 1);
  Tensor gradient = reduction(c, 4) == Reduction::mean ? c(0) / c(6) : c(0);
  return where(loss.counted, -gradient * loss.weight, 0).to(c.out().dtype);
}

void add_losses(OperatorTable& t) {
  t.add("nll_loss_forward nll_loss2d_forward", nll_loss);
  t.add("nll_loss_backward nll_loss2d_backward", nll_loss_backward);

  t.add("mse_loss", [](const Call& c) { return reduced(c, 2, (c(0) - c(1)) * (c(0) - c(1))); });
  t.add("mse_loss_backward", [](const Call& c) { return 2 * (c(1) - c(2)) * spread(c, 3); });
  t.add("huber_loss", [](const Call& c) {
    Tensor gap = abs(c(0) - c(1));
    return reduced(c, 2, where(gap < c(3), 0.5 * gap * gap, c(3) * (gap - 0.5 * c(3))));
  });
  t.add("huber_loss_backward",
        [](const Call& c) { return clamp(c(1) - c(2), -c(4), c(4)) * spread(c, 3); });
  t.add("smooth_l1_loss", [](const Call& c) {
    Tensor gap = abs(c(0) - c(1));
    return reduced(c, 2, where(gap < c(3), 0.5 * gap * gap / c(3), gap - 0.5 * c(3)));
  });
  t.add("smooth_l1_loss_backward", [](const Call& c) {
    if (c.number(4) == 0) refuse("devices differ where the loss has a corner");
    return clamp((c(1) - c(2)) / c(4), -1, 1) * spread(c, 3);
  });
  t.add("soft_margin_loss", [](const Call& c) { return reduced(c, 2, log1p(exp(-c(0) * c(1)))); });
  t.add("soft_margin_loss_backward",
        [](const Call& c) { return -c(2) * sigmoid(-c(1) * c(2)) * spread(c, 3); });

  t.add("binary_cross_entropy", [](const Call& c) {
    auto probability = [&](size_t k) {
      return c(k).require((c(k) >= 0) & (c(k) <= 1), "an element is not between 0 and 1");
    };
    Tensor p = probability(0);
    Tensor y = probability(1);
    Tensor terms = (y - 1) * maximum(log1p(-p), -100) - y * maximum(log(p), -100);
    return reduced(c, 3, c.has(2) ? terms * c(2) : terms);
  });
  t.add("binary_cross_entropy_backward", [](const Call& c) {
    Tensor slope = (c(1) - c(2)) / maximum((1 - c(1)) * c(1), 1e-12);
    return (c.has(3) ? slope * c(3) : slope) * spread(c, 4);
  });
  t.add("binary_cross_entropy_with_logits", [](const Call& c) {
    Tensor log_sigmoid = minimum(c(0), 0) - log1p(exp(-abs(c(0))));
    Tensor terms =
        (1 - c(1)) * c(0) - (c.has(3) ? ((c(3) - 1) * c(1) + 1) * log_sigmoid : log_sigmoid);
    return reduced(c, 4, c.has(2) ? terms * c(2) : terms);
  });
}

} // namespace hotpass
