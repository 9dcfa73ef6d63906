#include "kernel/transpose.h"

namespace hotpass {
namespace {

constexpr int64_t kLeastElements = int64_t{4} * kTileElements;
constexpr int64_t kLeastRows = 32;
constexpr int64_t kLeastColumnStep = 4;
constexpr int kMostTileBytes = 8;     // For each element, over all tiles.
constexpr size_t kMostStoreTiles = 5; // That fit in 48 KiB.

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

bool may_have_tiles(const Kernel& kernel) {
  return !kernel.is_rowwise() && !kernel.is_columnwise() && !kernel.scatters() &&
         kernel.rows.hint() >= kLeastRows &&
         (kernel.rows * kernel.columns).hint() >= kLeastElements;
}

bool runs_down_columns(const Kernel& kernel, const Instruction& access) {
  Expr position = position_of(kernel, access);
  return step_along(position, kRow) == 1 && step_along(position, kColumn) >= kLeastColumnStep;
}

StagedKernel stage_loads(const Kernel& kernel, TileShape shape, int first_buffer) {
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

StagedKernel stage_stores(const Kernel& kernel, TileShape shape, int first_buffer) {
  // A thread writes 8 columns. Each 8 start 16 bytes later, so that a warp's bytes fall in
  // different banks, and each column is still aligned for the wide loads of the copy.
  auto in_tile = [&](Expr row, Expr column) {
    return column % shape.columns * shape.rows + column % shape.columns / 8 * 16 + row % shape.rows;
  };
  StagedKernel staged{.stages_stores = true};
  KernelBuilder main(kernel.rows, kernel.columns);
  KernelBuilder staging(kernel.columns, kernel.rows);
  const Expr row = staging.kernel.column();
  const Expr column = staging.kernel.row();
  const std::vector<Id> stores = transposed_stores(kernel);
  main.splice(
      kernel, kernel.row(), kernel.column(), [&](Id id, Instruction& i) -> std::optional<Id> {
        if (std::ranges::count(stores, id) == 0) return std::nullopt;
        const int tile = first_buffer + static_cast<int>(staged.tiles.size());
        staged.tiles.push_back({i.dtype, shape.columns * (shape.rows + 2)});
        // The copy moves bytes, which need no conversion.
        staging.store(i.buffer,
                      Substitution(Shape{row, column})(position_of(kernel, kernel.code[id])),
                      staging.load(tile, DType::u8, in_tile(row, column)), Level::element);
        i.buffer = tile;
        i.operands[0] = main.index(in_tile(kernel.row(), kernel.column()));
        return std::nullopt;
      });
  staged.staging = std::move(staging.kernel);
  staged.main = pruned(main.kernel);
  return staged;
}

} // namespace

std::vector<Id> transposed_loads(const Kernel& kernel) {
  if (!may_have_tiles(kernel)) return {};
  std::vector<Id> loads;
  int bytes = 0;
  for (Id id = 0; id < std::ssize(kernel.code); ++id) {
    const Instruction& i = kernel.code[id];
    if (i.code != Code::load || bytes + size_of(i.dtype) > kMostTileBytes) continue;
    bool is_formula = std::ranges::none_of(
        i.operands, [&](Id k) { return k != kNone && depends_on_data(kernel.code[k]); });
    bool is_written = std::ranges::any_of(kernel.code, [&](const Instruction& other) {
      return other.code == Code::store && other.buffer == i.buffer;
    });
    if (is_formula && !is_written && runs_down_columns(kernel, i)) {
      loads.push_back(id);
      bytes += size_of(i.dtype);
    }
  }
  return loads;
}

std::vector<Id> transposed_stores(const Kernel& kernel) {
  std::vector<Id> stores;
  for (Id id = 0; id < std::ssize(kernel.code) && stores.size() < kMostStoreTiles; ++id) {
    const Instruction& i = kernel.code[id];
    if (i.code != Code::store || !is_float8(i.dtype) || !may_have_tiles(kernel)) continue;
    bool is_read = std::ranges::any_of(kernel.code, [&](const Instruction& other) {
      return other.code == Code::load && other.buffer == i.buffer;
    });
    if (!is_read && runs_down_columns(kernel, i)) stores.push_back(id);
  }
  return stores;
}

StagedKernel stage_transposes(const Kernel& kernel, TileShape shape, int first_buffer) {
  return (transposed_stores(kernel).empty() ? stage_loads : stage_stores)(kernel, shape,
                                                                          first_buffer);
}

} // namespace hotpass
