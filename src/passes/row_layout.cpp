#include "passes/row_layout.h"

namespace hotpass {
namespace {

constexpr int kMostRefinements = 8;

Expr flat_position(const Shape& at, const Shape& sizes) { return dot(at, dense_strides(sizes)); }

Shape position_at(Expr flat, const Shape& sizes) {
  return unflatten(flat, sizes, row_major(static_cast<int>(sizes.size())));
}

/// What follows from a condition, and does not depend on variable `id`.
Expr without_variable(Expr condition, int id) {
  if (condition.terms().size() != 1) return 1;
  Expr rest = 1;
  for (const Atom* factor : condition.terms()[0].factors) {
    if (!uses_variable(Expr(*factor), id)) rest = rest * Expr(*factor);
  }
  return rest;
}

/// Coordinates that are written in other variables, over which a map has no divisions. For the rows
/// of `x[:, :-1].flatten(0, 1)` those are the batch and the position.
class Refinement {
public:
  explicit Refinement(const Shape& sizes) : at(coordinates(sizes)), extents(sizes) {}

  /// Splits each variable that one of `exprs` divides into a quotient and a remainder.
  void split(const Shape& exprs) {
    for (int round = 0; round < kMostRefinements; ++round) {
      const Atom* division = nullptr;
      for (Expr e : exprs) {
        for_each_atom(Substitution(at)(e), [&](const Atom& atom) {
          bool divides = atom.kind == Atom::floor_div || atom.kind == Atom::mod;
          const Atom* dividend = divides ? atom.a.atom() : nullptr;
          if (dividend != nullptr && dividend->kind == Atom::variable && !atom.b.has_variables() &&
              dividend->a / atom.b * atom.b == dividend->a)
            division = &atom;
        });
      }
      if (division == nullptr) return;
      int id = division->a.atom()->id;
      extents[id] = extents[id] / division->b;
      extents.push_back(division->b);
      replace(id, variable(id) * division->b + variable(static_cast<int>(extents.size()) - 1));
    }
  }

  /// Gives each variable the range in which `valid` can hold.
  void narrow(Expr valid) {
    for (int round = 0; round < kMostRefinements; ++round) {
      Expr left = Substitution(at)(valid);
      if (left.terms().size() != 1 ||
          std::ranges::none_of(left.terms()[0].factors,
                               [&](const Atom* factor) { return narrow_by(*factor); }))
        return;
    }
  }

  Expr variable(int id) const { return Expr::variable(id, extents[id]); }

  Shape at;
  Shape extents; ///< Of the variables, by id.

private:
  bool narrow_by(const Atom& condition) {
    for (int id = 0; condition.kind == Atom::nonneg && id < std::ssize(extents); ++id) {
      if (!uses_variable(condition.a, id)) continue;
      Expr last = condition.a + variable(id);
      Expr first = variable(id) - condition.a;
      if (last.has_variables() && first.has_variables()) return false;
      extents[id] = last.has_variables() ? extents[id] - first : last + 1;
      replace(id, variable(id) + (last.has_variables() ? first : 0));
      return true;
    }
    return false;
  }

  void replace(int id, Expr value) {
    Substitution substitute(id, value);
    for (Expr& e : at) e = substitute(e);
  }
};

/// Solves `map(at) == target` for coordinates in `sizes`, and multiplies `exists` by the condition
/// that they are in range. Each entry of the map must be an offset plus a number in mixed radix.
std::optional<Shape> invert(const Shape& map, const Shape& sizes, const Shape& target,
                            Expr& exists) {
  Refinement refined(sizes);
  refined.split(map);
  const Shape& extents = refined.extents;
  Shape solution(extents.size(), 0);
  std::vector<bool> is_solved(extents.size());
  for (size_t axis = 0; axis < map.size(); ++axis) {
    Expr e = Substitution(refined.at)(map[axis]);
    Expr offset = Substitution(Shape(extents.size(), 0))(e);
    Expr affine = offset;
    std::vector<std::pair<Expr, int>> strides;
    for (int id = 0; id < std::ssize(extents); ++id) {
      if (!uses_variable(e, id)) continue;
      Shape unit(extents.size(), 0);
      unit[id] = 1;
      strides.emplace_back(Substitution(unit)(e) - offset, id);
      affine = affine + strides.back().first * refined.variable(id);
    }
    if (affine != e) return std::nullopt;
    std::ranges::sort(strides, std::greater(), [](auto& entry) { return entry.first.hint(); });
    Expr rest = target[axis] - offset;
    for (size_t k = 0; k < strides.size(); ++k) {
      auto [stride, id] = strides[k];
      bool overlaps = k > 0 && !proves_nonneg(strides[k - 1].first - stride * extents[id]);
      if (is_solved[id] || overlaps || !proves_nonneg(stride - 1)) return std::nullopt;
      is_solved[id] = true;
      solution[id] = rest / stride;
      rest = rest % stride;
      exists = exists * within(solution[id], extents[id]);
    }
    exists = exists * equal(rest, 0);
  }
  for (size_t id = 0; id < extents.size(); ++id) {
    if (!is_solved[id] && extents[id] != 1) return std::nullopt;
  }
  Substitution solve(solution);
  for (Expr& e : refined.at) e = solve(e);
  return refined.at;
}

} // namespace

RowMap RowMap::identity(Expr count) {
  Expr row = Expr::variable(0, count);
  return {count, row, row, 1};
}

Shape RowLayout::locate(const Shape& sizes, Expr row, Expr column) const {
  Shape at = position_at(Substitution(0, row)(map.own_row), outer(sizes));
  if (has_columns()) at.insert(at.begin() + column_axis, column);
  return at;
}

bool RowLayout::varies_by_row(Expr e, size_t rank) const {
  bool found = false;
  for_each_atom(e, [&](const Atom& atom) {
    found |= atom.kind == Atom::variable && atom.id != column_axis &&
             static_cast<size_t>(atom.id) < rank;
  });
  return found;
}

std::optional<RowLayout> follow_rows(const RowLayout& source, const Window& window,
                                     const Shape& sizes, std::vector<RowMap>& known) {
  const int rank = static_cast<int>(sizes.size());
  Shape rows = source.outer(window.map);
  const Shape source_sizes = source.outer(window.source->type.sizes);
  auto picks_rows = [&](int id) {
    return std::ranges::any_of(rows, [&](Expr e) { return uses_variable(e, id); });
  };
  RowLayout layout;
  for (int axis = 0; axis < rank; ++axis) {
    if (sizes[axis] != 1 && !picks_rows(axis)) layout.column_axis = axis;
  }
  const Shape own = layout.outer(sizes);
  if (own.empty() || picks_rows(rank) || layout.varies_by_row(source.column(window.map), rank))
    return std::nullopt;

  // From here on the variables count only the axes of rows.
  Shape renumbered = coordinates(own);
  if (layout.has_columns()) renumbered.insert(renumbered.begin() + layout.column_axis, 0);
  Substitution renumber(renumbered);
  for (Expr& e : rows) e = renumber(e);
  Expr matrix_row = Substitution(0, flat_position(rows, source_sizes))(source.map.matrix_row);
  Expr valid = renumber(without_variable(window.valid, layout.column_axis));
  Refinement refined(own);
  refined.split({matrix_row, valid});
  refined.narrow(valid);
  for (const RowMap& map : known) {
    Expr expected = Substitution(0, flat_position(refined.at, own))(map.matrix_row);
    if (map.count == product(own) && expected == Substitution(refined.at)(matrix_row))
      return RowLayout{map, layout.column_axis};
  }

  if (layout.varies_by_row(window.valid, rank)) return std::nullopt;
  Expr exists = source.map.exists;
  auto at = invert(rows, own, position_at(source.map.own_row, source_sizes), exists);
  if (!at) return std::nullopt;
  Substitution flatten(position_at(Expr::variable(0, product(own)), own));
  layout.map = {product(own), flatten(matrix_row), flat_position(*at, own), exists};
  known.push_back(layout.map);
  return layout;
}

} // namespace hotpass
