// Operators that put a tensor together from regions of others.

#include <utility>

#include "ops/indexing.h"
#include "ops/slices.h"
#include "ops/table.h"
#include "support/integers.h"

namespace hotpass {
namespace {

/// A generated kernel tests every piece for every element, so it takes only a few.
constexpr size_t kMostPieces = 32;
/// A piece of a stack with this many elements is worth a kernel of its own.
constexpr int64_t kLargePiece = 1 << 18;
constexpr size_t kMostLargePieces = 4;

/// Joins single numbers in groups, and then the groups. Torch would need a tensor for each number.
Tensor join_numbers(std::vector<Tensor> pieces, int axis) {
  while (pieces.size() > kMostPieces) {
    std::vector<std::vector<Tensor>> groups(divide_up(pieces.size(), kMostPieces));
    for (size_t k = 0; k < pieces.size(); ++k)
      groups[k / kMostPieces].push_back(pieces[k].stored());
    pieces.clear();
    for (const auto& group : groups) pieces.push_back(concatenate(group, axis).stored());
  }
  return concatenate(pieces, axis);
}

/// Each group of pieces is one kernel, which writes its slice of the result in place.
Tensor join_in_groups(const Call& c, const std::vector<Tensor>& pieces, int axis, ptrdiff_t size) {
  Tensor result = c.zeros();
  Expr start = 0;
  for (auto piece = pieces.begin(); piece != pieces.end();) {
    auto end = piece + std::min(size, pieces.end() - piece);
    Tensor group = concatenate({std::exchange(piece, end), end}, axis);
    Shape map = coordinates(group.sizes());
    map[axis] = map[axis] + std::exchange(start, start + group.size(axis));
    result =
        result.with(c.decomposer.scatter(Math::second, result.value(), group.value(), map, {}, {}));
  }
  return result;
}

Tensor join_pieces(const Call& c, bool stacked) {
  int axis = c.axis(1, c.out().rank());
  std::vector<Tensor> pieces;
  for (Tensor piece : c.tensors(0)) {
    if (piece.numel() != 0)
      pieces.push_back((stacked ? piece.unsqueeze(axis) : piece).to(c.out().dtype));
  }
  if (stacked && axis == 0 && pieces.size() > kMostLargePieces &&
      pieces[0].numel().hint() >= kLargePiece)
    return join_in_groups(c, pieces, axis, 1);
  if (pieces.size() <= kMostPieces) return pieces.empty() ? c.zeros() : concatenate(pieces, axis);
  if (std::ranges::any_of(pieces, [](Tensor piece) { return piece.numel() != 1; }))
    return join_in_groups(c, pieces, axis, kMostPieces / 2);
  return join_numbers(std::move(pieces), axis);
}

/// `base`, with `part[map]` in place of the elements where `inside` holds.
Tensor overlay(Tensor base, Tensor part, const Shape& map, Expr inside) {
  Tensor placed = part.to(base.dtype()).view(base.sizes(), map, inside);
  auto fill = constant_of(base.value());
  bool is_zero = fill && to_string(*fill) == to_string(convert(int64_t{0}, base.dtype()));
  return is_zero ? placed : where(base.condition(inside), placed, base);
}

Tensor overlay_slice(const Call& c, Tensor base, Tensor part, int axis, Expr start, Expr step) {
  Shape region = base.sizes();
  if (part.rank() == base.rank()) region[axis] = part.size(axis);
  c.expect_sizes(part.sizes(), region);
  Shape map = coordinates(base.sizes());
  Expr distance = map[axis] - start;
  map[axis] = distance / step;
  return overlay(base, part, map,
                 within(distance, part.size(axis) * step) * equal(distance % step, 0));
}

// In each `into_` function, the arguments that describe the region start at position 2.

Tensor into_slice(const Call& c, Tensor base, Tensor part) {
  int axis = c.axis(2, base.rank());
  Expr extent = base.size(axis);
  Expr start = slice_start(c, 3, extent);
  Expr end = c.has(4) ? slice_start(c, 4, extent) : extent;
  if (part.rank() == base.rank())
    c.expect_sizes({part.size(axis)}, {ceil_div(max(end - start, 0), c.size(5))});
  return overlay_slice(c, base, part, axis, start, c.size(5));
}

Tensor into_selection(const Call& c, Tensor base, Tensor part) {
  int axis = c.axis(2, base.rank());
  return overlay_slice(c, base, part.unsqueeze(axis), axis, c.position(3, base.size(axis)), 1);
}

/// Arguments `first` to `first + 2` are the offset and the two axes.
Tensor overlay_diagonal(const Call& c, size_t first, Tensor base, Tensor part) {
  int row = c.axis(first + 1, base.rank());
  int column = c.axis(first + 2, base.rank());
  Shape at = coordinates(base.sizes());
  Order others = row_major(base.rank());
  std::erase_if(others, [&](int k) { return k == row || k == column; });
  Expr offset = c.size(first);
  Shape region = pick(base.sizes(), others);
  region.push_back(
      max(min(base.size(row) + min(offset, 0), base.size(column) - max(offset, 0)), 0));
  c.expect_sizes(part.sizes(), region);
  Shape map = pick(at, others);
  map.push_back(min(at[row], at[column]));
  return overlay(base, part, map, equal(at[column] - at[row], offset));
}

Tensor into_diagonal(const Call& c, Tensor base, Tensor part) {
  return overlay_diagonal(c, 2, base, part);
}

/// A padding mode: for a `position` that may lie outside [0, size), the one that is read.
using Edge = std::function<Expr(Expr position, Expr size)>;

/// For each element of a padded tensor, its place in argument `source`. The amounts follow that.
Shape padded_map(const Call& c, size_t source, const Shape& padded, const Edge& place) {
  Shape amounts = c[source + 1].shape();
  Shape map = coordinates(padded);
  for (size_t k = 0; k < amounts.size() / 2; ++k) {
    size_t axis = map.size() - 1 - k;
    map[axis] = place(map[axis] - amounts[2 * k], c.tensor(source).sizes()[axis]);
  }
  return map;
}

Tensor constant_pad(const Call& c) {
  Expr inside = 1;
  Shape map = padded_map(c, 0, c.out().sizes, [&](Expr at, Expr size) {
    inside = inside * within(at, size);
    return at;
  });
  return overlay(c.as(2, c.out().dtype).broadcast(c.out().sizes), c.tensor(0), map, inside);
}

void add_padding(OperatorTable& t, std::string_view kind, const Edge& edge) {
  for (int axes : {1, 2, 3}) {
    t.add(str(kind, "_pad", axes, 'd'), [=](const Call& c) {
      return c.tensor(0).view(c.out().sizes, padded_map(c, 0, c.out().sizes, edge));
    });
    t.add(str(kind, "_pad", axes, "d_backward"), [=](const Call& c) {
      Places places(c.tensor(0).sizes());
      for (Expr position : padded_map(c, 1, places.domain(), edge)) places.compute(position);
      return places.scatter(c, Math::add, c.zeros(), c.tensor(0));
    });
  }
}

Decomposition triangle(int sign) {
  return [=](const Call& c) {
    Tensor x = c.tensor(0);
    Shape at = coordinates(x.sizes());
    return where(x.condition(nonneg(sign * (at.end()[-1] - at.end()[-2] - c.size(1)))), x, 0);
  };
}

} // namespace

void add_assembly(OperatorTable& t) {
  t.add("cat.default", [](const Call& c) { return join_pieces(c, false); });
  t.add("stack", [](const Call& c) { return join_pieces(c, true); });

  for (auto [name, into] : {std::pair{"slice", &into_slice},
                            {"select", &into_selection},
                            {"diagonal", &into_diagonal}}) {
    t.add(str(name, "_scatter"),
          [into = into](const Call& c) { return into(c, c.tensor(0), c.tensor(1)); });
    t.add(str(name, "_backward"),
          [into = into](const Call& c) { return into(c, c.zeros(), c.tensor(0)); });
  }

  t.add("diag_embed", [](const Call& c) { return overlay_diagonal(c, 1, c.zeros(), c.tensor(0)); });

  t.add("constant_pad_nd", constant_pad);
  add_padding(t, "replication", [](Expr at, Expr size) { return min(max(at, 0), size - 1); });
  add_padding(t, "reflection",
              [](Expr at, Expr size) { return min(max(at, -at), 2 * (size - 1) - at); });

  t.add("triu", triangle(1));
  t.add("tril", triangle(-1));
}

} // namespace hotpass
