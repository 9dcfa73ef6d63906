#pragma once

#include "kernel/source.h"

// The statements that give a thread its rows and its chunks of columns. One that is past the last
// repeats the last, and is not `live`.
namespace hotpass::cuda {

/// Declares `chunk[k]` and `live[k]` for the chunks from `first` on. With a tail, `width[k]` is how
/// many columns are left at each.
void choose_chunks(CodeWriter& out, bool has_tail, std::string_view thread = "threadIdx.x");

/// Opens the loop along a row, and chooses the chunks of each turn.
void open_chunks(CodeWriter& out, const KernelSpec& spec, bool has_tail);

/// Opens the loop over a block's rows, and declares `row` and `row_live`. At a depth above 1 it
/// opens a second scope, in which k runs over the rows `row[k]` of the thread's one chunk.
void open_rows(CodeWriter& out, const KernelSpec& spec, bool has_tail);

/// Likewise for a flat block that covers `height` rows from `top`.
void open_tile_rows(CodeWriter& out, const Tiling& tiling, bool has_tail, std::string_view top,
                    int height);

void close_rows(CodeWriter& out, const Tiling& tiling);

} // namespace hotpass::cuda
