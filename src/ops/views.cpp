// Operators that read each element from one other place.

#include "ops/slices.h"
#include "ops/table.h"

namespace hotpass {
namespace {

Tensor slice(const Call& c) {
  Tensor x = c.tensor(0);
  int axis = c.axis(1, x.rank());
  Expr length = c.out().sizes[axis];
  if (length == x.size(axis) && c.size(4) == 1) return x;
  return x.slice(axis, slice_start(c, 2, x.size(axis)), length, c.size(4));
}

/// Consecutive pieces along the axis that argument `k` names. An unbound axis is gone from them.
Decomposition pieces(size_t k) {
  return [=](const Call& c) {
    Tensor x = c.tensor(0);
    int axis = c.axis(k, x.rank());
    Results results;
    Expr start = 0;
    for (const Value& piece : c.node.results) {
      Expr length = piece.type.rank() < x.rank() ? Expr(1) : piece.type.sizes[axis];
      results.push_back(x.slice(axis, start, length));
      start = start + length;
    }
    return results;
  };
}

Tensor diagonal(const Call& c) {
  Tensor x = c.tensor(0);
  int row = c.axis(2, x.rank());
  int column = c.axis(3, x.rank());
  Shape at = coordinates(c.out().sizes);
  Shape map;
  auto next = at.begin();
  for (int k = 0; k < x.rank(); ++k) {
    map.push_back(k == row      ? at.back() + max(-c.size(1), 0)
                  : k == column ? at.back() + max(c.size(1), 0)
                                : *next++);
  }
  return x.view(c.out().sizes, map);
}

Tensor unfold(const Call& c) {
  Tensor x = c.tensor(0);
  if (x.rank() == 0) return x;
  int axis = c.axis(1, x.rank());
  Shape map = coordinates(c.out().sizes);
  map[axis] = map[axis] * c.size(3) + map.back();
  map.pop_back();
  return x.view(c.out().sizes, map);
}

/// Reads the memory behind its argument as eager lays it out.
Tensor as_strided(const Call& c) {
  const Value* owner = c.decomposer.root(c.node.value(0));
  Type type = c.out();
  type.strides = c[2].shape();
  type.offset = c.has(3) ? c.size(3) : c.node.value(0)->type.offset;
  Expr last = type.offset;
  for (int k = 0; k < type.rank(); ++k) last = last + (type.sizes[k] - 1) * type.strides[k];
  if (!is_dense(owner->type) || owner->type.offset != 0 || !proves_nonneg(type.offset) ||
      !proves_within(last, owner->type.numel())) {
    refuse("it may reach memory outside its argument");
  }
  return {c.decomposer, c.decomposer.alias(c.decomposer.placed(owner), type)};
}

/// Only where the new values fill the whole memory, as they do after a change of strides.
Tensor as_strided_scatter(const Call& c) {
  const Type& base = c.node.value(0)->type;
  Tensor values = c.tensor(1).to(base.dtype);
  Type window{
      .dtype = base.dtype, .device = base.device, .sizes = values.sizes(), .strides = c[3].shape()};
  if (values.sizes() != c[2].shape() || window.numel() != base.numel() || !is_dense(window) ||
      !is_dense(base) || !same_layout(base, c.out()) || base.offset != 0 ||
      (c.has(4) && c.size(4) != 0)) {
    refuse("it writes a part of the memory");
  }
  Expr position = dot(coordinates(base.sizes), base.strides);
  return values.view(base.sizes, unflatten(position, window.sizes, order_of(window)));
}

Tensor repeat(const Call& c) {
  Tensor x = c.tensor(0);
  Shape at = coordinates(c.out().sizes);
  Shape map(at.end() - x.rank(), at.end());
  for (int k = 0; k < x.rank(); ++k) map[k] = map[k] % x.size(k);
  return x.view(c.out().sizes, map);
}

Tensor flip(const Call& c) {
  Tensor x = c.tensor(0);
  if (c[1].shape().empty()) return x;
  Shape map = coordinates(x.sizes());
  for (int axis : c.axes(1, x.rank())) map[axis] = x.size(axis) - 1 - map[axis];
  return x.view(x.sizes(), map);
}

Tensor roll(const Call& c) {
  Tensor x = c.tensor(0);
  if (c[2].shape().empty()) x = x.reshape({x.numel()});
  Shape map = coordinates(x.sizes());
  Shape shifts = c[1].shape();
  auto shift = shifts.begin();
  for (int axis : c.axes(2, x.rank())) map[axis] = (map[axis] - *shift++) % x.size(axis);
  return x.view(x.sizes(), map).reshape(c.out().sizes);
}

Tensor rotate(const Call& c) {
  Tensor x = c.tensor(0);
  Order plane = c.axes(2, x.rank());
  Shape sizes = c.out().sizes;
  Shape map = coordinates(sizes);
  for (int64_t turn = 0; turn < (c[1].integer() & 3); ++turn) {
    map[plane[0]] = sizes[plane[0]] - 1 - map[plane[0]];
    std::swap(map[plane[0]], map[plane[1]]);
    std::swap(sizes[plane[0]], sizes[plane[1]]);
  }
  return x.view(c.out().sizes, map);
}

/// Splits the last axes of the first argument into `parts`, and puts those in `order`.
Tensor shuffled(const Call& c, int axes, const Shape& parts, const Order& order) {
  Tensor x = c.tensor(0);
  Shape sizes(x.sizes().begin(), x.sizes().end() - axes);
  Order whole = row_major(x.rank() - axes);
  for (int axis : order) whole.push_back(x.rank() - axes + axis);
  sizes.insert(sizes.end(), parts.begin(), parts.end());
  return x.reshape(sizes).permute(whole).reshape(c.out().sizes);
}

Tensor pixel_shuffle(const Call& c) {
  Tensor x = c.tensor(0);
  Expr r = c.size(1);
  return shuffled(c, 3, {x.size(-3) / (r * r), r, r, x.size(-2), x.size(-1)}, {0, 3, 1, 4, 2});
}

Tensor pixel_unshuffle(const Call& c) {
  Tensor x = c.tensor(0);
  Expr r = c.size(1);
  return shuffled(c, 3, {x.size(-3), x.size(-2) / r, r, x.size(-1) / r, r}, {0, 2, 4, 1, 3});
}

Tensor channel_shuffle(const Call& c) {
  Tensor x = c.tensor(0);
  Shape map = coordinates(x.sizes());
  map[1] = map[1] % c.size(1) * (x.size(1) / c.size(1)) + map[1] / c.size(1);
  return x.view(x.sizes(), map);
}

Tensor reinterpret(const Call& c) {
  Tensor x = c.tensor(0);
  DType dtype = c.out().dtype;
  // Kernels hold the narrow dtypes in wider registers.
  if (size_of(dtype) != size_of(x.dtype()) || size_of(dtype) < 4 || !is_dense(c.out()))
    refuse("it regroups bytes");
  return x.with(x.builder().pointwise(Math::bitcast, {x.value()}, dtype));
}

} // namespace

void add_views(OperatorTable& t) {
  t.add_view("alias detach lift_fresh expand", [](const Call& c) {
    c.ignore({2}); // implicit, of expand
    return c.tensor(0);
  });
  t.add_view("view.default _unsafe_view _reshape_alias squeeze unsqueeze",
             [](const Call& c) { return c.tensor(0).reshape(c.out().sizes); });
  t.add_view("permute",
             [](const Call& c) { return c.tensor(0).permute(c.axes(1, c.out().rank())); });
  t.add_view("t", [](const Call& c) {
    return c.out().rank() < 2 ? c.tensor(0) : c.tensor(0).transpose(0, 1);
  });
  t.add_view("transpose.int", [](const Call& c) {
    return c.tensor(0).at_least_1d().transpose(c.axis(1, c.out().rank()),
                                               c.axis(2, c.out().rank()));
  });
  t.add_view("slice.Tensor", slice);
  t.add_view("select.int", [](const Call& c) {
    Tensor x = c.tensor(0);
    int axis = c.axis(1, x.rank());
    return x.slice(axis, c.position(2, x.size(axis)), 1);
  });
  t.add_view("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes", pieces(2));
  t.add_view("unbind.int", pieces(1));
  t.add_view("diagonal.default", diagonal);
  t.add_view("unfold", unfold);
  t.add_view("as_strided", as_strided);

  t.add("as_strided_scatter", as_strided_scatter);
  t.add("repeat", repeat);
  t.add("flip", flip);
  t.add("roll", roll);
  t.add("rot90", rotate);
  t.add("pixel_shuffle", pixel_shuffle);
  t.add("pixel_unshuffle", pixel_unshuffle);
  t.add("channel_shuffle", channel_shuffle);
  t.add("narrow_copy", [](const Call& c) {
    Tensor x = c.tensor(0);
    int axis = c.axis(1, x.rank());
    Expr start = wrap(c.size(2), x.size(axis));
    c.expect_in_range(nonneg(start) * nonneg(x.size(axis) - start - c.size(3)));
    return x.slice(axis, start, c.size(3));
  });
  t.add("view.dtype view_copy.dtype", reinterpret);
}

} // namespace hotpass
