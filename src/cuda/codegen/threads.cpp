#include "cuda/codegen/threads.h"

#include "support/integers.h"

namespace hotpass::cuda {
namespace {

void choose_rows(CodeWriter& out, int depth, bool has_tail, const std::string& is_live,
                 const std::string& row) {
  if (depth == 1) {
    out.line("const bool row_live = ", is_live, ';');
    out.line("const Index row = ", row, ';');
    return;
  }
  out.line("const bool row_live = live[0];");
  out.line("const Index own_chunk = chunk[0];");
  out.open();
  out.line("constexpr int kUnroll = ", depth, ';');
  out.line("bool live[kUnroll];");
  out.line("Index row[kUnroll], chunk[kUnroll]", has_tail ? ", width[kUnroll];" : ";");
  out.open("EACH(k, kUnroll)");
  out.line("live[k] = ", is_live, ';');
  out.line("row[k] = ", row, ';');
  out.line("chunk[k] = own_chunk;");
  if (has_tail) out.line("width[k] = columns - own_chunk * kLanes;");
  out.close();
}

/// Whether it stores long rows of an odd length, one element at a time. The walk of each row then
/// starts early, so that a warp writes whole sectors of the L2 cache. That saves a fifth of the
/// time.
bool needs_skew(const KernelSpec& spec) {
  const Kernel& kernel = spec.kernel;
  const bool stores_rows = std::ranges::any_of(kernel.code, [&](const Instruction& i) {
    return i.code == Code::store && i.level == Level::element && !i.scattered &&
           position_of(kernel, i) == kernel.row() * kernel.columns + kernel.column();
  });
  return stores_rows && spec.tiling.lanes == 1 && spec.tiling.depth == 1 &&
         spec.tiling.unroll > 1 && !kernel.has(Code::scan_row) && !kernel.is_columnwise() &&
         !proves_multiple(kernel.columns, 32);
}

} // namespace

void open_chunks(CodeWriter& out, const KernelSpec& spec, bool has_tail) {
  const bool is_skewed = needs_skew(spec);
  out.open("for (Index first = Index(blockIdx.x) * (kAcross * kUnroll)",
           is_skewed ? " - Index(u32(row) * u32(columns) % 32)" : "",
           "; first < chunks; first += gridDim.x * (kAcross * kUnroll))");
  choose_chunks(out, has_tail);
  if (is_skewed) out.line("EACH(k, kUnroll) if (chunk[k] < 0) live[k] = false, chunk[k] = 0;");
}

void choose_chunks(CodeWriter& out, bool has_tail, std::string_view thread) {
  out.line("bool live[kUnroll];");
  out.line("Index chunk[kUnroll]", has_tail ? ", width[kUnroll];" : ";");
  out.open("EACH(k, kUnroll)");
  out.line("const Index mine = first + k * kAcross + ", thread, ';');
  out.line("live[k] = mine < chunks;");
  out.line("chunk[k] = minimum<Index>(mine, chunks - 1);");
  if (has_tail) out.line("width[k] = columns - chunk[k] * kLanes;");
  out.close();
}

void open_rows(CodeWriter& out, const KernelSpec& spec, bool has_tail) {
  int depth = spec.tiling.depth;
  bool only_sums_columns = spec.kernel.has(Code::reduce_column) && !spec.kernel.is_rowwise();
  // Column sums start at the last row, which the kernel before has most likely left in the L2
  // cache. They in turn leave the first rows there, for the kernel that applies them.
  auto row_at = [&](std::string_view turn) {
    return only_sums_columns && spec.tiling.split
               ? str("maximum<Index>(rows - 1 - (", turn, "), 0)")
               : str("minimum<Index>(", turn, ", rows - 1)");
  };
  if (only_sums_columns && depth == 1) out.line("#pragma unroll 2");
  std::string rows = depth == 1 ? "kDown" : str("(kDown * ", depth, ')');
  out.open("for (Index top = Index(blockIdx.y) * ", rows, "; top < rows; top += gridDim.y * ", rows,
           ')');
  std::string turn =
      depth == 1 ? "top + Index(threadIdx.y)" : "top + k * kDown + Index(threadIdx.y)";
  choose_rows(out, depth, has_tail, turn + " < rows", row_at(turn));
}

void open_tile_rows(CodeWriter& out, const Tiling& tiling, bool has_tail, std::string_view top,
                    int height) {
  out.line("const Index y = threadIdx.x / kAcross;");
  out.open("EACH(pass, ", divide_up(height, tiling.down * tiling.depth), ')');
  std::string below = tiling.depth == 1 ? "pass * kDown + y" : "(pass * kUnroll + k) * kDown + y";
  choose_rows(out, tiling.depth, has_tail,
              str("y < kDown && ", below, " < ", height, " && ", top, " + ", below, " < rows"),
              str("minimum<Index>(", top, " + ", below, ", rows - 1)"));
}

void close_rows(CodeWriter& out, const Tiling& tiling) {
  if (tiling.depth > 1) out.close();
  out.close();
}

} // namespace hotpass::cuda
