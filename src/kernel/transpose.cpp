#include "kernel/transpose.h"

namespace hotpass {
namespace {

constexpr int64_t kLeastElements = int64_t{4} * kTileElements;
constexpr int64_t kLeastRows = 32;
constexpr int64_t kLeastColumnStep = 4;
constexpr int kMostTileBytes = 8; // For each element, over all tiles.

bool depends_on_data(const Instruction& index) {
  bool found = false;
  for_each_input(index, [&](Id) { found = true; });
  return found;
}

/// How far a position moves from the first element to the next along `variable`.
int64_t step_along(Expr position, KernelVariable variable) {
  auto at = [&](int64_t value) {
    return evaluate(position, [&](const Atom& atom) {
      return atom.kind == Atom::symbol ? atom.hint : atom.id == variable ? value : 0;
    });
  };
  return at(1) - at(0);
}

} // namespace

std::vector<Id> transposed_loads(const Kernel& kernel) {
  if (kernel.is_rowwise() || kernel.has(Code::reduce_column) || kernel.scatters() ||
      kernel.rows.hint() < kLeastRows || (kernel.rows * kernel.columns).hint() < kLeastElements)
    return {};
  std::vector<Id> loads;
  int bytes = 0;
  for (Id id = 0; id < std::ssize(kernel.code); ++id) {
    const Instruction& i = kernel.code[id];
    if (i.code != Code::load || bytes + size_of(i.dtype) > kMostTileBytes) continue;
    Expr position = position_of(kernel, i);
    bool is_formula = std::ranges::none_of(
        i.operands, [&](Id k) { return k != kNone && depends_on_data(kernel.code[k]); });
    bool is_written = std::ranges::any_of(kernel.code, [&](const Instruction& other) {
      return other.code == Code::store && other.buffer == i.buffer;
    });
    if (is_formula && !is_written && step_along(position, kRow) == 1 &&
        step_along(position, kColumn) >= kLeastColumnStep) {
      loads.push_back(id);
      bytes += size_of(i.dtype);
    }
  }
  return loads;
}

StagedKernel stage_transposed_loads(const Kernel& kernel, TileShape shape, int first_buffer) {
  std::vector<Id> loads = transposed_loads(kernel);
  // An odd number of words from one column to the next spreads both walks over the banks.
  auto pitch = [&](DType dtype) { return shape.rows + std::max(4 / size_of(dtype), 1); };
  auto in_tile = [&](Expr row, Expr column, DType dtype) {
    return column % shape.columns * pitch(dtype) + row % shape.rows;
  };
  StagedKernel staged;
  KernelBuilder staging(kernel.columns, kernel.rows);
  Expr row = staging.kernel.column();
  Expr column = staging.kernel.row();
  std::vector<Id> moved =
      staging.splice(kernel, row, column, [](Id, Instruction& i) -> std::optional<Id> {
        if (i.code == Code::require) return i.operands[1];
        return i.code == Code::store ? std::optional(kNone) : std::nullopt;
      });
  for (Id id : loads) {
    DType dtype = kernel.code[id].dtype;
    staging.store(first_buffer + static_cast<int>(staged.tiles.size()), in_tile(row, column, dtype),
                  moved[id], Level::element);
    staged.tiles.push_back({dtype, shape.columns * pitch(dtype)});
  }
  KernelBuilder main(kernel.rows, kernel.columns);
  main.splice(kernel, kernel.row(), kernel.column(),
              [&](Id id, Instruction& i) -> std::optional<Id> {
                auto tile = std::ranges::find(loads, id);
                if (tile == loads.end()) return std::nullopt;
                return main.load(first_buffer + static_cast<int>(tile - loads.begin()), i.dtype,
                                 in_tile(kernel.row(), kernel.column(), i.dtype));
              });
  staged.staging = pruned(staging.kernel);
  staged.main = pruned(main.kernel);
  return staged;
}

} // namespace hotpass
