#include "templates/attention/arrangement.h"

#include "passes/placement.h"

namespace hotpass {
namespace {

Order joined(Order axes, const Order& more) {
  axes.insert(axes.end(), more.begin(), more.end());
  return axes;
}

Shape with_last(Shape sizes, Expr last) {
  sizes.push_back(last);
  return sizes;
}

bool contains(const Order& axes, int axis) { return std::ranges::count(axes, axis) > 0; }

Order without_units(Order axes, const Shape& sizes) {
  std::erase_if(axes, [&](int axis) { return sizes[axis] == 1; });
  return axes;
}

} // namespace

std::optional<Order> permutation_of(const Node& call) {
  const bool transposes = call.name == "aten.transpose.int";
  if (!transposes && call.name != "aten.permute.default") return std::nullopt;
  const Shape& sizes = call.value(0)->type.sizes;
  Order order = row_major(static_cast<int>(sizes.size()));
  if (order.empty()) return std::nullopt;
  auto axis = [&](int64_t k) { return static_cast<int>(k < 0 ? k + std::ssize(sizes) : k); };
  if (transposes) {
    std::swap(order.at(axis(call.arguments[1].integer())),
              order.at(axis(call.arguments[2].integer())));
  } else {
    std::ranges::transform(call.arguments[1].shape(), order.begin(),
                           [&](Expr k) { return axis(k.hint()); });
  }
  return std::ranges::is_sorted(without_units(order, sizes)) ? std::nullopt : std::optional(order);
}

Expr position_after(const Node& call, Expr position) {
  const auto order = permutation_of(call);
  if (!order) return position;
  const Type& type = call.value(0)->type;
  return dot(unflatten(position, type.sizes, row_major(type.rank())),
             dense_strides(type.sizes, *order));
}

Expr position_before(const Node& call, Expr position) {
  const auto order = permutation_of(call);
  if (!order) return position;
  const Shape& sizes = call.value(0)->type.sizes;
  return dot(unflatten(position, sizes, *order), dense_strides(sizes));
}

std::optional<Arrangement> Arrangement::find(Expr position, const Shape& flat, const Shape& sizes,
                                             int key_axis) {
  const auto strided = as_strided({nullptr, {position}, 1}, {.sizes = sizes}, {1});
  if (!strided || strided->offset != 0) return std::nullopt;
  Order order = without_units(row_major(strided->rank()), sizes);
  // An axis whose size is 1 in this call has the stride of the one around it.
  std::ranges::stable_sort(order, std::greater(), [&](int axis) {
    return std::pair(strided->strides[axis].hint(), sizes[axis].hint());
  });
  if (dot(pick(coordinates(sizes), order), dense_strides(pick(sizes, order))) != position)
    return std::nullopt;

  Arrangement result;
  auto next = order.begin();
  while (next != order.end() && product(pick(sizes, result.matrices)) != flat[0])
    result.matrices.push_back(*next++);
  result.queries.assign(next, order.end());
  if (result.queries.empty()) return std::nullopt;
  const bool is_first = result.queries.front() == key_axis && flat[1] == sizes[key_axis];
  const bool is_last = result.queries.back() == key_axis && flat[2] == sizes[key_axis];
  if (!is_first && !is_last) return std::nullopt;
  result.is_transposed = !is_last;
  std::erase(result.queries, key_axis);
  return result;
}

HeadAxes::HeadAxes(Shape sizes, int key_axis, const Arrangement& weights)
    : sizes_(std::move(sizes)), key_axis_(key_axis) {
  Order group = weights.queries;
  if (!group.empty()) {
    query_ = {std::ranges::max(group, {}, [&](int axis) {
      return std::pair(!sizes_[axis].constant(), sizes_[axis].hint());
    })};
    std::erase(group, query_[0]);
  }
  // The number of heads is fixed. The softmax's first axis is the batch even where its size is 1.
  const Order& matrices = weights.matrices;
  size_t batch_axes = sizes_[0] == 1 || matrices.empty() ? 0 : 1;
  for (size_t k = 0; k < matrices.size(); ++k) {
    if (!sizes_[matrices[k]].constant()) batch_axes = k + 1;
  }
  const auto split = matrices.begin() + static_cast<ptrdiff_t>(batch_axes);
  batch_.assign(matrices.begin(), split);
  heads_ = joined({split, matrices.end()}, group);
}

bool HeadAxes::suits(const Arrangement& arrangement) const {
  return query_.empty() || contains(arrangement.queries, query_[0]);
}

Expr HeadAxes::position() const {
  const Order order = joined(joined(batch_, heads_), joined(query_, {key_axis_}));
  return dot(pick(coordinates(sizes_), order), dense_strides(pick(sizes_, order)));
}

Tensor HeadAxes::by_queries(Tensor x, const Arrangement& a) const {
  return to_heads(x, joined(a.matrices, a.queries), query_);
}

Tensor HeadAxes::from_queries(Tensor heads, const Arrangement& a) const {
  return from_heads(heads, joined(a.matrices, a.queries), query_)
      .reshape({count(a.matrices), count(a.queries), heads.size(-1)});
}

Tensor HeadAxes::by_keys(Tensor x, const Arrangement& a) const {
  return to_heads(x, joined(a.matrices, {key_axis_}), {key_axis_});
}

Tensor HeadAxes::from_keys(Tensor heads, const Arrangement& a) const {
  return from_heads(heads, joined(a.matrices, {key_axis_}), {key_axis_})
      .reshape({count(a.matrices), sizes_[key_axis_], heads.size(-1)});
}

Tensor HeadAxes::by_scores(Tensor x) const {
  const Order others = all_but_keys();
  return to_heads(x.permute(joined(others, {key_axis_})), without_units(others, sizes_), query_);
}

Tensor HeadAxes::from_scores(Tensor heads) const {
  const Order others = all_but_keys();
  Order back = row_major(static_cast<int>(others.size()));
  back.insert(back.begin() + key_axis_, static_cast<int>(others.size()));
  return from_heads(heads, without_units(others, sizes_), query_)
      .reshape(with_last(pick(sizes_, others), heads.size(-1)))
      .permute(back);
}

Tensor HeadAxes::to_heads(Tensor x, const Order& own, const Order& positions) const {
  const Expr last = x.size(-1);
  const Order all = joined(joined(batch_, heads_), positions);
  const Shape apart = with_last(pick(sizes_, all), last), at = coordinates(apart);
  Shape map;
  for (int axis : own) map.push_back(at.at(std::ranges::find(all, axis) - all.begin()));
  return x.reshape(with_last(pick(sizes_, own), last))
      .view(apart, with_last(map, at.back()))
      .reshape({count(batch_), count(heads_), count(positions), last});
}

Tensor HeadAxes::from_heads(Tensor heads, const Order& own, const Order& positions) const {
  const Expr last = heads.size(-1);
  const Order all = joined(joined(batch_, heads_), positions);
  const Shape sizes = with_last(pick(sizes_, own), last), at = coordinates(sizes);
  Shape map;
  Order repeated;
  for (int k = 0; k < std::ssize(all); ++k) {
    const auto found = std::ranges::find(own, all[k]);
    if (found == own.end()) repeated.push_back(k);
    map.push_back(found == own.end() ? Expr(0) : at[found - own.begin()]);
  }
  const Tensor apart = heads.reshape(with_last(pick(sizes_, all), last));
  return (repeated.empty() ? apart : apart.sum(repeated)).view(sizes, with_last(map, at.back()));
}

Order HeadAxes::all_but_keys() const {
  Order axes = row_major(static_cast<int>(sizes_.size()));
  std::erase(axes, key_axis_);
  return axes;
}

} // namespace hotpass
