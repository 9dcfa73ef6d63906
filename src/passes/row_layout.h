#pragma once

#include "ir/builder.h"

// Follows the rows of a matrix through reshapes, slices and padding.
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
  /// Whether the value's last axis runs along a row. Otherwise it has one number for each row.
  bool has_columns = true;

  /// The entries of a shape or a map that belong to the axes of rows.
  Shape outer(const Shape& all) const { return {all.begin(), all.end() - (has_columns ? 1 : 0)}; }
  Expr width(const Shape& sizes) const { return has_columns ? sizes.back() : 1; }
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

/// Whether `e` depends on one of the first `count` variables.
bool uses_variable_below(Expr e, size_t count);

} // namespace hotpass
