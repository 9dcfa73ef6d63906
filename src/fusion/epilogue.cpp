// A kernel enters an epilogue in one of three ways:
//
// - One without reductions enters whole.
// - One that reduces in a single walk, as for a bias gradient or a log-sum-exp, leaves a partial
//   result for each strip. A small kernel combines those.
// - One that walks its rows twice, as a norm does, hands over what it stores in the first walk,
//   such as the sum with the residual, and then reads only that.

#include "fusion/epilogue.h"

#include "kernel/transforms.h"
#include "templates/template.h"

namespace hotpass {
namespace {

/// A kernel may cover the epilogue's columns several times over, as a concatenation does.
constexpr int kMostEpiloguePieces = 4;

bool is_reduction(const Instruction& i) {
  return i.code == Code::reduce_row || i.code == Code::reduce_column || i.code == Code::sum_exp;
}

/// For each instruction, whether it needs the result of a reduction.
std::vector<bool> find_late(const Kernel& kernel) {
  std::vector<bool> is_late(kernel.code.size());
  for (size_t id = 0; id < is_late.size(); ++id) {
    for_each_input(kernel.code[id], [&](Id input) {
      is_late[id] = is_late[id] || is_late[input] || is_reduction(kernel.code[input]);
    });
  }
  return is_late;
}

bool walks_twice(const Kernel& kernel) {
  const std::vector<bool> is_late = find_late(kernel);
  for (size_t id = 0; id < is_late.size(); ++id) {
    const Instruction& i = kernel.code[id];
    if (i.is_sink() ? i.level == Level::element && is_late[id]
                    : is_reduction(i) && is_late[i.operands[0]]) {
      return true;
    }
  }
  return false;
}

/// Whether it loads a buffer that it also stores, so that the order of its threads would matter.
bool reads_own_stores(const Kernel& kernel) {
  return std::ranges::any_of(kernel.code, [&](const Instruction& load) {
    return load.code == Code::load && std::ranges::any_of(kernel.code, [&](const Instruction& i) {
             return i.code == Code::store && i.buffer == load.buffer;
           });
  });
}

} // namespace

Epilogue::Epilogue(const Statement& gemm, Expr part_distance, int first_new_buffer)
    : part_distance(part_distance), gemm_(&gemm), first_new_buffer_(first_new_buffer) {
  const Type& result = gemm.node->type();
  const Expr width = result.sizes.back();
  const int parts = part_distance == 0 ? 1 : 2;
  KernelBuilder out(product(Shape(result.sizes.begin(), result.sizes.end() - 1)), width / parts);
  for (int part = 0; part < parts; ++part) {
    const Expr column =
        column_among(parts, parts == 1 ? width : part_distance, part, out.kernel.column());
    out.store(gemm.results[0], out.kernel.row() * width + column,
              out.add({.code = Code::input, .dtype = result.dtype, .buffer = part}),
              Level::element);
  }
  kernel = std::move(out.kernel);
}

std::optional<Kernel> Epilogue::take(const Kernel& whole) {
  if (whole.scatters() || whole.has(Code::tuple) || reads_own_stores(whole)) return std::nullopt;
  if (std::ranges::none_of(whole.code, is_reduction))
    return take_flat(whole) ? std::optional(Kernel{}) : std::nullopt;
  const Kernel merged = merge_softmax_walks(whole);
  return walks_twice(merged) ? take_first_walk(whole) : take_reductions(merged);
}

bool Epilogue::take_flat(const Kernel& flat) {
  const Expr distance = part_distance == 0 ? kernel.columns : part_distance;
  for (int pieces = 1; pieces <= kMostEpiloguePieces; ++pieces) {
    if (flat.rows != 1 || flat.columns != kernel.rows * kernel.columns * pieces) continue;
    KernelBuilder out = copy();
    for (int piece = 0; piece < pieces; ++piece) {
      out.splice(flat, 0,
                 kernel.row() * kernel.columns * pieces +
                     column_among(pieces, distance, piece, kernel.column()));
    }
    return accept(out);
  }
  return false;
}

std::optional<Kernel> Epilogue::take_reductions(const Kernel& whole) {
  const bool by_row = whole.has(Code::reduce_row);
  if (by_row && whole.has(Code::reduce_column)) return std::nullopt;
  const int strip = by_row ? kStripColumns : kStripRows;
  const Expr strips = ceil_div(by_row ? whole.columns : whole.rows, strip);

  // Its rows are the result's, or the result's without their padding, or any run of whole strips.
  Expr row = kernel.row();
  Expr column = kernel.column();
  Expr exists = 1;
  if (whole.rows != kernel.rows || whole.columns != kernel.columns) {
    if (!by_row) return std::nullopt;
    if (whole.rows == kernel.rows && strips == ceil_div(kernel.columns, strip) &&
        proves_nonneg(kernel.columns - whole.columns)) {
      exists = less(column, whole.columns);
    } else if (whole.rows * whole.columns == kernel.rows * kernel.columns &&
               proves_multiple(whole.columns, strip) && proves_multiple(kernel.columns, strip)) {
      const Expr position = row * kernel.columns + column;
      row = position / whole.columns;
      column = position % whole.columns;
    } else {
      return std::nullopt;
    }
  }

  std::vector<Type> buffers = new_buffers;
  auto [partial, total] = split_reductions(
      whole, by_row ? Code::reduce_row : Code::reduce_column, strips, [&](DType dtype, Expr size) {
        buffers.push_back(
            dense({.dtype = dtype, .device = gemm_->node->type().device, .sizes = {size}}));
        return first_new_buffer_ + static_cast<int>(buffers.size()) - 1;
      });
  Substitution strip_for_part(kPart, (by_row ? whole.column() : whole.row()) / strip);
  KernelBuilder out = copy();
  const size_t known = out.kernel.code.size();
  out.splice(partial, row, column, [&](Id, Instruction& i) -> std::optional<Id> {
    i.expr = strip_for_part(i.expr);
    if (exists == 1) return std::nullopt;
    if (i.code == Code::store && i.level == Level::element)
      i.operands[2] = out.index(exists, DType::boolean);
    if (is_reduction(i)) {
      const Scalar nothing = identity(i.code == Code::sum_exp ? Math::max : i.math, i.dtype);
      i.operands[0] = out.math(Math::where, i.dtype, out.index(exists, DType::boolean),
                               i.operands[0], out.constant(nothing, i.dtype));
    }
    return std::nullopt;
  });
  // A load in the padding might leave its buffer.
  auto loads_by_column = [&](const Instruction& i) {
    return i.code == Code::load && uses_variable(position_of(out.kernel, i), kColumn);
  };
  if ((exists != 1 &&
       std::ranges::any_of(std::span(out.kernel.code).subspan(known), loads_by_column)) ||
      !accept(out)) {
    return std::nullopt;
  }
  new_buffers = std::move(buffers);
  return std::move(total);
}

std::optional<Kernel> Epilogue::take_first_walk(const Kernel& whole) {
  const std::vector<bool> is_late = find_late(whole);
  std::unordered_map<Id, const Instruction*> stores; // By the value that each stores.
  auto is_early_store = [&](Id id) {
    const Instruction& i = whole.code[id];
    return i.code == Code::store && i.level == Level::element && !is_late[id];
  };
  KernelBuilder first(1, whole.rows * whole.columns);
  first.splice(whole, first.kernel.column() / whole.columns, first.kernel.column() % whole.columns,
               [&](Id id, Instruction& i) -> std::optional<Id> {
                 if (is_early_store(id)) stores[whole.code[id].operands[1]] = &whole.code[id];
                 const bool stays = is_late[id] || is_reduction(i) || i.code == Code::store;
                 return stays && !is_early_store(id) ? std::optional(kNone) : std::nullopt;
               });
  if (stores.empty() || !take_flat(pruned(first.kernel))) return std::nullopt;

  KernelBuilder rest(whole.rows, whole.columns);
  rest.splice(whole, whole.row(), whole.column(), [&](Id id, Instruction&) -> std::optional<Id> {
    if (is_early_store(id)) return kNone;
    const auto found = stores.find(id);
    if (found == stores.end()) return std::nullopt;
    const Instruction& store = *found->second;
    return rest.load(store.buffer, store.dtype, position_of(whole, store));
  });
  return pruned(rest.kernel);
}

KernelBuilder Epilogue::copy() const {
  KernelBuilder out(kernel.rows, kernel.columns);
  out.splice(kernel, kernel.row(), kernel.column());
  return out;
}

bool Epilogue::accept(const KernelBuilder& out) {
  Kernel larger = pruned(out.kernel);
  if (reads_own_stores(larger) || !gemm_->claimed_by->epilogue->accepts(*gemm_->node, larger))
    return false;
  kernel = std::move(larger);
  return true;
}

} // namespace hotpass
