// Float8 GEMMs read both factors along the inner axis, so training needs most tensors in two
// layouts. The copy that transposes one becomes a second store of the kernel that writes it:
//
//     #1[row, column] = cast(#0[row, column])          v = cast(#0[row, column])
//     #2[column, row] = #1[row, column]          =>    #1[row, column] = v
//                                                      #2[column, row] = v
//
// That store goes through a tile of shared memory; see kernel/transpose.h.

#include "fusion/plan.h"

namespace hotpass {
namespace {

/// A copy that swaps the last two axes of `batch` matrices of `height` by `width`.
struct Transpose {
  int source, destination;
  Expr batch, height, width;

  /// The position in the destination, of an element whose row is counted over all matrices.
  Expr position(Expr row, Expr column) const {
    return batch == 1 ? column * height + row
                      : (row / height * width + column) * height + row % height;
  }
};

Expr innermost_size(const Type& type) { return type.sizes[order_of(type).back()]; }

std::optional<Transpose> as_transpose(const Kernel& kernel, const Plan& plan) {
  if (kernel.rows != 1 || kernel.code.empty() || kernel.has(Code::require)) return std::nullopt;
  const Instruction& store = kernel.code.back();
  if (store.code != Code::store || !is_float8(store.dtype) || store.scattered ||
      buffers_of(kernel).size() != 2 || position_of(kernel, store) != kernel.column())
    return std::nullopt;
  const Instruction& load = kernel.code[store.operands[1]];
  if (load.code != Code::load || load.operands[1] != kNone) return std::nullopt;
  const Buffer& from = plan.buffers[load.buffer];
  const Buffer& to = plan.buffers[store.buffer];
  if (from.is_shared || to.is_shared || to.source != Buffer::allocated || from.type.rank() < 2 ||
      to.type.rank() < 2)
    return std::nullopt;
  const Expr width = innermost_size(from.type), height = innermost_size(to.type);
  const Expr batch = kernel.columns == width * height ? 1 : kernel.columns / (width * height);
  const Shape at = coordinates({batch, width, height});
  const Expr read =
      Substitution(kColumn, (at[0] * width + at[1]) * height + at[2])(position_of(kernel, load));
  if (batch * width * height != kernel.columns || read != (at[0] * height + at[2]) * width + at[1])
    return std::nullopt;
  return Transpose{load.buffer, store.buffer, batch, height, width};
}

/// `writer` with the transposed store as well, if it can have that through a tile.
std::optional<Kernel> with_transpose(const Kernel& writer, const Transpose& transpose) {
  KernelBuilder out(transpose.batch * transpose.height, transpose.width);
  const Expr row = out.kernel.row(), column = out.kernel.column();
  const Expr flat = row * transpose.width + column;
  if (writer.is_rowwise() || writer.has(Code::reduce_column) || writer.scatters()) return {};
  if (writer.rows == 1 && writer.columns == out.kernel.rows * out.kernel.columns) {
    out.splice(writer, 0, flat);
  } else if (writer.rows == out.kernel.rows && writer.columns == out.kernel.columns) {
    out.splice(writer, row, column); // It has one such store already.
  } else {
    return std::nullopt;
  }
  const Id value = out.load(transpose.source, DType::f8e4m3, flat); // Gives what was stored there.
  if (const Instruction& made = out.kernel.code[value];
      made.code == Code::load && made.buffer == transpose.source)
    return std::nullopt;
  out.store(transpose.destination, transpose.position(row, column), value, Level::element);
  const bool is_tiled = transposed_loads(out.kernel).empty() &&
                        transposed_stores(out.kernel).size() > transposed_stores(writer).size();
  return is_tiled ? std::optional(pruned(out.kernel)) : std::nullopt;
}

} // namespace

void fuse_transposes(Plan& plan, const Options& options) {
  std::vector<Statement> statements;
  std::vector<int> writers(plan.buffers.size(), -1); // The last of each buffer, in `statements`.
  std::vector<bool> is_read(plan.buffers.size());
  std::vector<int> sources;
  int barrier = -1;
  for (Statement& statement : plan.statements) {
    const bool is_gpu_kernel = statement.node == nullptr && options.target(statement.device).cuda;
    auto transpose = is_gpu_kernel ? as_transpose(statement.kernel, plan) : std::nullopt;
    if (int writer = transpose ? writers[transpose->source] : -1;
        writer > barrier && statements[writer].node == nullptr &&
        writers[transpose->destination] < 0) {
      if (auto kernel = with_transpose(statements[writer].kernel, *transpose)) {
        statements[writer].kernel = std::move(*kernel);
        writers[transpose->destination] = writer;
        sources.push_back(transpose->source);
        continue;
      }
    }
    const int position = static_cast<int>(statements.size());
    if (statement.is_barrier) barrier = position;
    statement.for_each_buffer([&](int buffer, bool is_written) {
      if (is_written) writers[buffer] = position;
      is_read[buffer] = is_read[buffer] || !is_written;
    });
    statements.push_back(std::move(statement));
  }
  // A layout that only the copy has read need not be stored.
  for (int source : sources) {
    if (is_read[source] || plan.buffers[source].source != Buffer::allocated) continue;
    Kernel& kernel = statements[writers[source]].kernel;
    for (Instruction& i : kernel.code) {
      if (i.code == Code::store && i.buffer == source) i = {};
    }
    kernel = pruned(kernel);
  }
  plan.statements = std::move(statements);
}

} // namespace hotpass
