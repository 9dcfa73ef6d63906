#pragma once

#include "ir/builder.h"

// Follows the rows of a matrix through reshapes, transposes, slices and padding.
namespace hotpass {

/// Which rows of the matrix a value has. Its own rows are numbered in row-major order.
struct RowMap {
  Expr count;      ///< Of its own rows.
  Expr matrix_row; ///< The row of the matrix that its row i0 stands for. No two share one.
  Expr own_row;    ///< The inverse, for row i0 of the matrix,
  Expr exists;     ///< wherever this holds.

  static RowMap identity(Expr count);
  bool operator==(const RowMap&) const = default;
};

struct RowLayout {
  RowMap map;
  /// The axis that runs along a row, or -1 if the value has one number for each row.
  int column_axis = -1;

  bool has_columns() const { return column_axis >= 0; }
  /// The entries of a shape or a map that belong to the other axes.
  Shape outer(Shape all) const {
    if (has_columns()) all.erase(all.begin() + column_axis);
    return all;
  }
  Expr width(const Shape& sizes) const { return has_columns() ? sizes[column_axis] : 1; }
  /// The entry of a map that says which column it is.
  Expr column(const Shape& map) const { return has_columns() ? map[column_axis] : 0; }
  /// Whether `e`, in the coordinates of a value of `rank` axes, depends on the row.
  bool varies_by_row(Expr e, size_t rank) const;
  /// The coordinates of `column` of the matrix's `row`, in a value of these sizes.
  Shape locate(const Shape& sizes, Expr row, Expr column) const;
  bool operator==(const RowLayout&) const = default;
};

/// The layout of a view of these `sizes`, if each of its rows shows one row of the source, and no
/// two show the same. The window may be a gather's, whose indices choose among columns.
///
/// A view that pads with rows must restore one of the `known` maps, as the gradient of a slice
/// does. A new map is added to those.
std::optional<RowLayout> follow_rows(const RowLayout& source, const Window& window,
                                     const Shape& sizes, std::vector<RowMap>& known);

} // namespace hotpass
