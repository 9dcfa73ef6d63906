#pragma once

// An epilogue is a kernel that a grouped GEMM runs on its result. Its rows are the result's. Its
// columns are too, or else one of two equal parts of them; `product` gives each part's element. It
// does arithmetic, and loads and stores at positions that are linear in the row and the column. It
// may sum its row, a tile at a time: the sum's store has one place for each tile.
namespace hotpass {

/// The columns of a tile, over all parts.
constexpr int kEpilogueColumns = 256;
constexpr int kMostEpilogueAccesses = 12;

} // namespace hotpass
