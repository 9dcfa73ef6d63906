// Nearest and linear resizing. Forward finds its pixels by integer formulas, so that neighbours can
// share their loads. In the gradients, each input pixel sums over the few output pixels that may
// have read it, one axis at a time, so they need no atomics and can fuse.

#include <bit>

#include "ops/indexing.h"
#include "ops/table.h"

namespace hotpass {
namespace {

enum class Sampling : uint8_t { nearest, nearest_exact, linear, linear_aligned };

/// Output position `o` lies at `(step * o + start) / parts` in the input.
struct Grid {
  Expr step, start, parts;

  Expr at(Expr o) const { return step * o + start; }
};

/// One axis of a resized image.
struct Resize {
  Sampling sampling;
  Expr input, output;
  std::optional<double> factor; ///< As the user gave it. The output size is rounded from it.

  bool is_linear() const { return sampling >= Sampling::linear; }
  bool is_aligned() const { return sampling == Sampling::linear_aligned; }

  /// Whether the two sizes alone say where it samples.
  bool follows_sizes() const {
    return !factor ||
           (*factor == std::floor(*factor) && output == static_cast<int64_t>(*factor) * input);
  }

  /// The factor, if it is a power of two. Float arithmetic on positions is then exact.
  std::optional<int64_t> exact_factor() const {
    int64_t k = (output / input).constant().value_or(0);
    bool is_exact = k > 0 && std::has_single_bit(static_cast<uint64_t>(k)) && output == k * input;
    return is_exact && follows_sizes() ? std::optional(k) : std::nullopt;
  }

  /// Of a linear resize that `follows_sizes`.
  Grid grid() const {
    if (is_aligned()) return {input - 1, 0, max(output - 1, 1)};
    if (Expr k = output / input; output == k * input) return {2, 1 - k, 2 * k};
    return {2 * input, input - output, 2 * output};
  }

  /// The first of the output positions that may read input position `i`, and their number.
  std::pair<Expr, Expr> readers(Expr i) const {
    if (is_linear() && follows_sizes()) {
      auto [step, start, parts] = grid();
      return {((i - 1) * parts - start) / step + 1, ceil_div(2 * parts, step)};
    }
    if (auto k = exact_factor()) return {i * *k, *k};
    const int64_t margin = factor ? 3 : 1; // For rounding.
    return {(2 * i - (is_linear() ? 1 : 0)) * output / (2 * input) - margin,
            ceil_div((is_linear() ? 2 : 1) * output, input) + 2 * margin};
  }

  /// Where output position `o` lies in the input, by eager's arithmetic. Not for aligned corners.
  Tensor source(Tensor o) const {
    Tensor last = o.number(input - 1);
    Tensor scale = factor ? o.number(1 / *factor) : o.number(input) / o.number(output);
    if (is_linear()) return clamp(scale * (o + 0.5) - 0.5, 0, last);
    return minimum(apply(Math::floor, {(sampling == Sampling::nearest ? o : o + 0.5) * scale}),
                   last);
  }

  /// How much of input position `i` goes into output position `o`.
  Tensor weight(Tensor i, Tensor o) const {
    return is_linear() ? maximum(1 - abs(source(o) - i), 0) : eq(source(o), i).to(i.dtype());
  }
};

Tensor nearest_pixels(Tensor x, int axis, const Resize& resize) {
  Shape sizes = x.sizes();
  sizes[axis] = resize.output;
  Shape map = coordinates(sizes);
  if (auto k = resize.exact_factor()) {
    map[axis] = map[axis] / *k;
    return x.view(sizes, map);
  }
  Tensor o = x.number(0.0).broadcast(sizes).position(axis).to(widened(x.dtype()));
  return places_along(x, axis, resize.source(o).to(DType::i64)).gather(x);
}

/// A formula of the coordinates over a size, with the sizes and the dtype of `like`.
Tensor fraction(Tensor like, Expr numerator, Expr denominator) {
  return like.formula(numerator).to(like.dtype()) * (1 / like.number(denominator));
}

/// Blends along `axis` and all later ones. `map` has chosen the input's positions before it.
Tensor blended(Tensor x, const Shape& sizes, Sampling sampling, Shape map, int axis) {
  if (axis == x.rank()) return x.view(sizes, map).widen();
  const Resize resize{sampling, x.size(axis), sizes[axis]};
  if (resize.input == resize.output) return blended(x, sizes, sampling, map, axis + 1);
  const Grid grid = resize.grid();
  const Expr place = grid.at(map[axis]);
  map[axis] = max(place / grid.parts, 0);
  Tensor below = blended(x, sizes, sampling, map, axis + 1);
  map[axis] = min(place / grid.parts + 1, resize.input - 1);
  Tensor above = blended(x, sizes, sampling, map, axis + 1);
  Tensor share = fraction(below, place % grid.parts, grid.parts);
  return apply(Math::fma, {above, share, below * (1 - share)});
}

/// `hotpass.resize(x, size, mode, align_corners)`.
Tensor resized(const Call& c) {
  Tensor x = c.tensor(0);
  const Shape& sizes = c.out().sizes;
  if (x.numel() == 0) refuse("it is empty");
  if (c.text(2).ends_with("linear"))
    return blended(x, sizes, c.flag(3) ? Sampling::linear_aligned : Sampling::linear,
                   coordinates(sizes), 2);
  const Sampling sampling = c.text(2) == "nearest" ? Sampling::nearest : Sampling::nearest_exact;
  for (int axis = 2; axis < x.rank(); ++axis)
    x = nearest_pixels(x, axis, {sampling, x.size(axis), sizes[axis]});
  return x;
}

constexpr int64_t kLongestChain = 8;

/// Over the last axis, as a chain of fused multiply-adds.
Tensor sum_of_products(Tensor a, Tensor b) {
  const int axis = a.rank() - 1;
  Tensor sum = a.slice(axis, 0, 1) * b.slice(axis, 0, 1);
  for (int64_t k = 1; k < a.size(axis).hint(); ++k)
    sum = apply(Math::fma, {a.slice(axis, k, 1), b.slice(axis, k, 1), sum});
  return sum;
}

Tensor sum_over_readers(Tensor gradient, int axis, const Resize& resize) {
  Shape sizes = gradient.sizes();
  sizes[axis] = resize.input;
  Shape result = sizes;
  Shape map = coordinates(sizes);
  Expr i = map[axis];
  auto [first, count] = resize.readers(i);
  sizes.push_back(count);
  map[axis] = first + coordinates(sizes).back();
  const Expr o = map[axis];
  Tensor terms = gradient.view(sizes, map, within(o, resize.output));
  // An infinite gradient must not meet a weight of zero.
  if (resize.is_linear() && resize.follows_sizes()) {
    const Grid grid = resize.grid();
    const Expr distance = max(min(grid.at(o), (resize.input - 1) * grid.parts), 0) - i * grid.parts;
    terms = gradient.view(sizes, map,
                          within(o, resize.output) * less(grid.at(o), (i + 1) * grid.parts));
    Tensor weight = 1 - abs(fraction(terms, distance, grid.parts));
    if (count.constant().value_or(kUnbounded) <= kLongestChain)
      return sum_of_products(terms, weight).reshape(result);
    terms = terms * weight;
  } else if (!resize.exact_factor()) {
    Tensor weight =
        resize.weight(terms.formula(i).to(terms.dtype()), terms.formula(o).to(terms.dtype()));
    terms = where(weight > 0, terms * weight, 0);
  }
  return terms.sum({gradient.rank()}).reshape(result);
}

/// The factors of the axes are the last arguments.
Tensor resize_backward(const Call& c, int axes, Sampling sampling) {
  Tensor gradient = c(0);
  if (!is_float(c.out().dtype) || gradient.rank() != axes + 2)
    refuse("it is not over images of floats");
  for (int axis = gradient.rank() - 1; axis >= 2; --axis) {
    size_t k = c.node.arguments.size() + axis - gradient.rank();
    Resize resize{sampling, c.out().sizes[axis], gradient.size(axis)};
    c.expect_sizes({resize.output}, {c[1].shape().at(axis - 2)});
    if (c.has(k) && c.number(k) > 0 && !resize.is_aligned()) resize.factor = c.number(k);
    auto input = static_cast<double>(resize.input.hint());
    if (resize.factor && static_cast<int64_t>(input * *resize.factor) != resize.output.hint())
      refuse("its factor does not give its size");
    if (!proves_nonneg(resize.input - (resize.is_aligned() ? 2 : 1)))
      refuse("its input may be one pixel");
    gradient = sum_over_readers(gradient, axis, resize);
  }
  return gradient;
}

} // namespace

void add_resizing(OperatorTable& t) {
  t.add("hotpass.resize", resized);
  for (auto [axes, linear] : {std::pair{1, "linear"}, {2, "bilinear"}, {3, "trilinear"}}) {
    auto add = [&, axes = axes](std::string_view name, Sampling sampling) {
      t.add(str(name, axes, "d_backward.default"), [=](const Call& c) {
        bool aligns = sampling == Sampling::linear && c.flag(3);
        return resize_backward(c, axes, aligns ? Sampling::linear_aligned : sampling);
      });
    };
    add("upsample_nearest", Sampling::nearest);
    add("_upsample_nearest_exact", Sampling::nearest_exact);
    add(str("upsample_", linear), Sampling::linear);
  }
}

} // namespace hotpass
