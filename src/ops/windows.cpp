// Pooling, and the other operators that slide a window. Their gradients gather from the windows
// that cover each element, so they need no atomics and can fuse.

#include <ranges>

#include "ops/table.h"

namespace hotpass {
namespace {

/// The windows along one axis. They start `stride / parts` apart, rounded down.
struct WindowAxis {
  Expr size;  ///< Of the axis.
  Expr count; ///< Of windows.
  Expr stride, parts = 1, padding = 0, dilation = 1;
  Expr overlap = 0; ///< Of a window with the next.
  Expr length;      ///< The most elements in a window.
  Expr depth;       ///< The most windows over an element.

  bool operator==(const WindowAxis&) const = default;
  Expr start(Expr window) const { return window * stride / parts - padding; }
  Expr end(Expr window) const { return ceil_div((window + 1) * stride, parts) - padding + overlap; }
  Expr last_window(Expr position) const { return ((position + padding + 1) * parts - 1) / stride; }
};
/// One for each of the last axes of a tensor.
using WindowAxes = std::vector<WindowAxis>;

WindowAxis regular(Expr size, Expr count, Expr length, Expr stride, Expr padding, Expr dilation) {
  Expr span = (length - 1) * dilation + 1;
  return {size, count, stride, 1, padding, dilation, span - stride, length, ceil_div(span, stride)};
}

WindowAxis adaptive(Expr size, Expr count) {
  if (size == 0 || count == 0) refuse("it pools nothing");
  if (proves_multiple(size, count)) return regular(size, count, size / count, size / count, 0, 1);
  return {size, count, size, count, 0, 1, 0, ceil_div(size, count) + 1, ceil_div(count, size) + 1};
}

/// Entry `axis` of a setting that may be given once for all axes.
Expr setting(const Call& c, size_t k, int axis, Expr otherwise = 1) {
  Shape list = c[k].get<Expr>() != nullptr ? Shape{c.size(k)} : c[k].shape();
  return list.empty() ? otherwise : list[list.size() == 1 ? 0 : axis];
}

/// A view with one more axis, at the end, for each `WindowAxis`. Those run over the elements of a
/// window or, for a gradient, over the windows that cover an element. Pooling reduces them.
struct WindowView {
  WindowView(Shape base, const WindowAxes& window_axes, Expr WindowAxis::* extent)
      : first(base.size() - window_axes.size()), rank(base.size()), sizes(std::move(base)) {
    for (const WindowAxis& along : window_axes) sizes.push_back(along.*extent);
    at = coordinates(sizes);
    map.assign(at.begin(), at.begin() + static_cast<int>(first));
  }
  Tensor read(Tensor x) const { return x.view(sizes, map, valid); }
  /// One axis at a time, because short reductions are unrolled. The new axes stay.
  Tensor reduce(Math math, Tensor x) const {
    for (size_t axis = sizes.size(); axis-- > rank;) x = x.reduce(math, {static_cast<int>(axis)});
    return x;
  }

  size_t first, rank;
  Shape sizes, at, map;
  Expr valid = 1;
  Expr position = 0; ///< Of the element, row-major among the pooled axes.
  Shape offsets;     ///< Of the element within the window.
};

WindowView elements_of_windows(const Shape& pooled, const WindowAxes& window_axes) {
  WindowView s(pooled, window_axes, &WindowAxis::length);
  for (size_t k = 0; k < window_axes.size(); ++k) {
    const WindowAxis& along = window_axes[k];
    Expr window = s.at[s.first + k];
    Expr element = along.start(window) + s.at[s.rank + k] * along.dilation;
    s.map.push_back(element);
    s.offsets.push_back(s.at[s.rank + k]);
    s.valid = s.valid * within(element, along.size) * less(element, along.end(window));
  }
  return s;
}

WindowView windows_over_elements(const Shape& whole, const WindowAxes& window_axes) {
  WindowView s(whole, window_axes, &WindowAxis::depth);
  for (size_t k = 0; k < window_axes.size(); ++k) {
    const WindowAxis& along = window_axes[k];
    Expr element = s.at[s.first + k];
    Expr window = along.last_window(element) - s.at[s.rank + k];
    Expr distance = element - along.start(window);
    s.map.push_back(window);
    s.offsets.push_back(distance / along.dilation);
    s.valid = s.valid * within(window, along.count) * less(element, along.end(window)) *
              equal(distance % along.dilation, 0);
    s.position = s.position * along.size + element;
  }
  return s;
}

enum class Kind : uint8_t { average, max, adaptive };

/// A call of a pooling operator or of its gradient, whose arguments come one later.
struct Pool {
  Pool(const Call& c, int axes, Kind kind, bool is_gradient)
      : c(c), kind(kind), first(is_gradient ? 1 : 0), whole(c.tensor(first).sizes()),
        pooled(is_gradient ? c.tensor(0).sizes() : c.out().sizes) {
    c.ignore({first + (kind == Kind::max ? 5 : 4)}); // ceil_mode, which only adds windows
    for (int k = 0; k < axes; ++k) {
      Expr size = whole.end()[k - axes];
      Expr count = pooled.end()[k - axes];
      if (kind == Kind::adaptive) {
        window_axes.push_back(adaptive(size, count));
        continue;
      }
      Expr length = setting(c, first + 1, k);
      window_axes.push_back(regular(size, count, length, setting(c, first + 2, k, length),
                                    setting(c, first + 3, k),
                                    kind == Kind::max ? setting(c, first + 4, k) : 1));
    }
  }

  /// `sums`, one for each window, divided by what an average counts.
  Tensor averaged(Tensor sums) const {
    bool counts_padding = kind == Kind::average && c.flag(first + 5);
    if (kind == Kind::average && c.has(first + 6)) return sums / sums.number(c.size(first + 6));
    Shape at = coordinates(pooled);
    Expr count = 1;
    auto window = at.end() - std::ssize(window_axes);
    for (const WindowAxis& along : window_axes) {
      Expr margin = counts_padding ? along.padding : 0;
      count = count *
              (min(along.end(*window), along.size + margin) - max(along.start(*window), -margin));
      ++window;
    }
    return sums / sums.formula(count).to(sums.dtype());
  }

  const Call& c;
  Kind kind;
  size_t first;
  Shape whole, pooled;
  WindowAxes window_axes;
};

Results average_pool(const Pool& pool) {
  WindowView s = elements_of_windows(pool.pooled, pool.window_axes);
  return pool.averaged(s.reduce(Math::add, s.read(pool.c(0))).reshape(pool.pooled));
}

Results average_pool_backward(const Pool& pool) {
  WindowView s = windows_over_elements(pool.whole, pool.window_axes);
  return s.reduce(Math::add, s.read(pool.averaged(pool.c(0))));
}

/// Which of a window's taps this is, row-major. `taps` has one for each pooled axis.
Expr tap_number(const Pool& pool, const Shape& taps) {
  Expr number = 0;
  for (size_t k = 0; k < taps.size(); ++k) number = number * pool.window_axes[k].length + taps[k];
  return number;
}

struct Maxima {
  Tensor values;
  Tensor taps; ///< Which tap has the maximum: the first of equals, or the last NaN.
};

constexpr int64_t kLongestWalk = 9;

/// Visits the taps in turn, as torch does. That takes the fewest instructions, which is what limits
/// the kernel.
Maxima walk_windows(const Pool& pool, const WindowView& s) {
  const Shape lengths(s.sizes.begin() + static_cast<int>(s.rank), s.sizes.end());
  const Order axes = row_major(static_cast<int>(lengths.size()));
  const Tensor x = pool.c(0);
  std::vector<std::pair<Tensor, Tensor>> taps; // The element, and whether there is one.
  for (int64_t k = 0; k < product(lengths).hint(); ++k) {
    Shape at = coordinates(pool.pooled);
    std::ranges::copy(unflatten(k, lengths, axes), std::back_inserter(at));
    Substitution place(at);
    Shape map = s.map;
    for (Expr& e : map) e = place(e);
    Tensor element = x.view(pool.pooled, map, place(s.valid));
    taps.emplace_back(element, element.condition(place(s.valid)));
  }
  auto number = [&](int64_t k) { return pool.c.scalar(k, DType::i32); };
  Tensor winner = number(0);
  for (int64_t k = std::ssize(taps); k-- > 0;) winner = where(taps[k].second, number(k), winner);
  Tensor best = pool.c.scalar(identity(Math::max, x.dtype()), x.dtype());
  for (int64_t k = 0; k < std::ssize(taps); ++k) {
    auto [element, is_inside] = taps[k];
    const Tensor wins = (is_inside & (element > best)) | is_nan(element);
    winner = where(wins, number(k), winner);
    best = where(wins, element, best);
  }
  return {best, winner.to(DType::u8)};
}

Maxima maxima_of(const Pool& pool) {
  WindowView s = elements_of_windows(pool.pooled, pool.window_axes);
  Expr taps = 1;
  for (const WindowAxis& along : pool.window_axes) taps = taps * along.length;
  if (taps.constant().value_or(kUnbounded) <= kLongestWalk) return walk_windows(pool, s);
  Tensor x = s.read(pool.c(0));
  Tensor inside = x.condition(s.valid);
  x = where(inside, x, pool.c.scalar(identity(Math::max, x.dtype()), x.dtype()));
  Tensor best = s.reduce(Math::max, x);
  DType dtype = proves_within(taps, limits(DType::i32).high) ? DType::i32 : DType::i64;
  Tensor tap = x.formula(tap_number(pool, s.offsets)).to(dtype);
  Tensor key = where(inside & eq(x, best), tap, tap.number(taps));
  key = s.reduce(Math::min, where(is_nan(x), -1 - tap, key)).reshape(pool.pooled);
  key = where(key < 0, -1 - key, key);
  return {best, proves_within(taps, limits(DType::u8).high) ? key.to(DType::u8) : key};
}

Results max_pool(const Pool& pool) {
  auto [values, taps] = maxima_of(pool);
  // Torch's index is the element's position in its plane.
  Tensor rest = taps.to(DType::i64);
  Tensor index = rest.number(0.0);
  Shape at = coordinates(pool.pooled);
  Expr step = 1;
  for (const WindowAxis& along : std::views::reverse(pool.window_axes)) {
    Tensor tap = apply(Math::rem, {rest, rest.number(along.length)});
    index = index + (rest.formula(along.start(at.back())) + tap * rest.number(along.dilation)) *
                        rest.number(step);
    rest = rest / rest.number(along.length);
    step = step * along.size;
    at.pop_back();
  }
  // Left to its readers, the last step of the walk would need its two operands stored instead.
  Value* result = values.reshape(pool.pooled).to(pool.c.out().dtype).value();
  return {values.with(values.builder().buffer(result, dense(result->type, result->order()))),
          index};
}

/// If forward is in this graph, it saves which tap won, in one byte where torch's index has eight.
Results max_pool_backward(const Pool& pool) {
  const Call& c = pool.c;
  size_t last = c.node.arguments.size() - 1;
  WindowView s = windows_over_elements(pool.whole, pool.window_axes);
  Tensor chosen = c.tensor(last);
  Expr own = s.position;
  auto forward =
      c.producer(last, str(c.node.name.substr(0, c.node.name.find("_backward")), ".default"));
  if (forward) {
    Pool before(*forward, static_cast<int>(pool.window_axes.size()), pool.kind, false);
    if (before.window_axes == pool.window_axes) {
      c.decomposer.continue_from(forward->node);
      chosen = maxima_of(before).taps;
      chosen.value()->node->marks.save |= !forward->node.marks.recompute;
      c.decomposer.continue_from(c.node);
      own = tap_number(pool, s.offsets);
    }
  }
  chosen = s.read(chosen);
  return s.reduce(Math::add,
                  where(eq(chosen, chosen.formula(own).to(chosen.dtype())), s.read(c(0)), 0));
}

/// The windows of `im2col` and `col2im`, whose kernel size is argument `k`.
WindowAxes patches(const Call& c, size_t k, const Shape& image) {
  WindowAxes window_axes;
  for (int axis : {0, 1}) {
    WindowAxis along =
        regular(image.end()[axis - 2], 0, setting(c, k, axis), setting(c, k + 3, axis),
                setting(c, k + 2, axis), setting(c, k + 1, axis));
    along.count = (along.size + 2 * along.padding - along.overlap) / along.stride;
    window_axes.push_back(along);
  }
  return window_axes;
}

Tensor image_to_columns(const Call& c) {
  Shape sizes = c.tensor(0).sizes();
  WindowAxes window_axes = patches(c, 1, sizes);
  int rank = c.tensor(0).rank();
  for (int axis : {0, 1}) sizes[rank - 2 + axis] = window_axes[axis].count;
  Tensor windows = elements_of_windows(sizes, window_axes).read(c.tensor(0));
  return windows.transpose(rank - 2, rank).transpose(rank - 1, rank + 1);
}

Tensor columns_to_image(const Call& c) {
  WindowAxes window_axes = patches(c, 2, c.out().sizes);
  Shape sizes(c.out().sizes.begin(), c.out().sizes.end() - 2);
  sizes.insert(sizes.end(), {window_axes[0].length, window_axes[1].length, window_axes[0].count,
                             window_axes[1].count});
  WindowView s = windows_over_elements(c.out().sizes, window_axes);
  s.map.insert(s.map.end() - 2, s.offsets.begin(), s.offsets.end());
  return s.reduce(Math::add, s.read(c(0).reshape(sizes)));
}

Tensor unfold_backward(const Call& c) {
  int last = c.out().rank() - 1;
  if (last < 0) return c(0).sum(row_major(c(0).rank()));
  int axis = c.axis(2, c.out().rank());
  Shape sizes = c.out().sizes;
  std::swap(sizes[axis], sizes[last]);
  WindowView s = windows_over_elements(
      sizes, {regular(sizes[last], c(0).size(axis), c.size(3), c.size(4), 0, 1)});
  s.map.push_back(s.offsets[0]);
  return s.reduce(Math::add, s.read(c(0).transpose(axis, last))).transpose(axis, last);
}

} // namespace

void add_windows(OperatorTable& t) {
  // Torch pools along one axis by adding a second.
  for (int axes : {2, 3}) {
    auto add = [&](const std::string& name, Kind kind, auto* forward, auto* backward) {
      t.add(name, [=](const Call& c) { return forward(Pool(c, axes, kind, false)); });
      t.add(name + "_backward", [=](const Call& c) { return backward(Pool(c, axes, kind, true)); });
    };
    add(str("avg_pool", axes, 'd'), Kind::average, average_pool, average_pool_backward);
    add(str("_adaptive_avg_pool", axes, 'd'), Kind::adaptive, average_pool, average_pool_backward);
    add(str("max_pool", axes, "d_with_indices"), Kind::max, max_pool, max_pool_backward);
    add(str("adaptive_max_pool", axes, 'd'), Kind::adaptive, max_pool, max_pool_backward);
  }
  t.add("im2col", image_to_columns);
  t.add("col2im", columns_to_image);
  t.add("unfold_backward", unfold_backward);
}

} // namespace hotpass
