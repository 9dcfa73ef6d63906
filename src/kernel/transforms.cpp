#include "kernel/transforms.h"

#include <map>
#include <numeric>
#include <set>

namespace hotpass {
namespace {

constexpr int64_t kNarrowestRow = 8;
constexpr int64_t kMostPieces = 4;

void for_each_index_atom(const Kernel& kernel, const std::function<void(const Atom&)>& visit) {
  for (const Instruction& instruction : kernel.code) for_each_atom(instruction.expr, visit);
}

bool is_math(const Instruction& i, Math math) { return i.code == Code::math && i.math == math; }

/// For each buffer, the number of its loads that move with both the row and the column.
std::map<int, int> element_loads(const Kernel& kernel) {
  std::map<int, int> counts;
  for (const Instruction& i : kernel.code) {
    if (i.code != Code::load) continue;
    const Expr position = position_of(kernel, i);
    if (uses_variable(position, kRow) && uses_variable(position, kColumn)) ++counts[i.buffer];
  }
  return counts;
}

int count_element_loads(const Kernel& kernel) {
  int total = 0;
  for (auto [buffer, count] : element_loads(kernel)) total += count;
  return total;
}

/// A kernel of half the rows, each of which does two that are `distance` apart.
Kernel with_paired_rows(const Kernel& kernel, int64_t distance) {
  KernelBuilder out(kernel.rows / 2, kernel.columns);
  const Expr first = out.kernel.row() / distance * 2 * distance + out.kernel.row() % distance;
  // The first row only hands its terms of the column reductions to the second.
  std::map<Id, Id> terms;
  std::vector<bool> is_left_out(kernel.code.size());
  out.splice(kernel, first, kernel.column(), [&](Id id, Instruction& i) -> std::optional<Id> {
    if (i.code == Code::reduce_column) terms[id] = i.operands[0];
    bool waits = i.code == Code::reduce_column || (i.is_sink() && i.level == Level::column);
    for_each_input(kernel.code[id], [&](Id input) { waits |= is_left_out[input]; });
    is_left_out[id] = waits;
    return waits ? std::optional(kNone) : std::nullopt;
  });
  out.splice(kernel, first + distance, kernel.column(),
             [&](Id id, Instruction& i) -> std::optional<Id> {
               if (i.code == Code::reduce_column)
                 i.operands[0] = out.math(i.math, i.dtype, terms.at(id), i.operands[0]);
               return {};
             });
  return pruned(out.kernel);
}

} // namespace

Kernel pair_rows(const Kernel& kernel, const Target& target, int most_rows) {
  constexpr int kFewestOfOneBuffer = 4;
  const int most_loads = kernel.has(Code::reduce_column) ? 24 : 40; // Sums need registers too.
  constexpr int64_t kFewestElements = 8192; // For each processor. Fewer need all their threads.
  const std::map<int, int> loads = element_loads(kernel);
  auto overwrites = [&](const Instruction& i) {
    return i.code == Code::store && loads.contains(i.buffer);
  };
  if (most_rows == 1 ||
      std::ranges::none_of(loads, [](auto& entry) { return entry.second >= kFewestOfOneBuffer; }) ||
      (kernel.rows * kernel.columns).hint() < kFewestElements * target.processors ||
      kernel.has(Code::tuple) || kernel.is_rowwise() || kernel.scatters() ||
      std::ranges::any_of(kernel.code, overwrites))
    return kernel;
  std::set<int64_t> distances{1}; // To the next pixel along each axis.
  for_each_index_atom(kernel, [&](const Atom& atom) {
    if (atom.kind == Atom::floor_div && atom.a == kernel.row() && atom.b.constant())
      distances.insert(atom.b.hint());
  });
  std::optional<Kernel> best;
  int least_cost = std::numeric_limits<int>::max();
  for (int64_t distance : distances) {
    if (!proves_multiple(kernel.rows, 2 * distance)) continue;
    Kernel paired = with_paired_rows(kernel, distance);
    const int after = count_element_loads(paired);
    // Adjacent rows lie in one block, where they share through the L1 cache in any case.
    const int cost = after * (distance == 1 ? 5 : 4);
    const bool saves_a_sixth = 3 * after <= 5 * count_element_loads(kernel);
    if (after > most_loads || !saves_a_sixth || cost >= least_cost) continue;
    least_cost = cost;
    best = std::move(paired);
  }
  return best ? pair_rows(*best, target, most_rows / 2) : kernel;
}

Kernel choose_width(const Kernel& kernel) {
  if (kernel.rows != 1 || kernel.is_rowwise() || kernel.is_columnwise()) return kernel;
  Expr width = kernel.columns;
  for_each_index_atom(kernel, [&](const Atom& atom) {
    bool divides = atom.kind == Atom::floor_div || atom.kind == Atom::mod;
    if (divides && atom.a == kernel.column() && !atom.b.has_variables() &&
        atom.b.hint() >= kNarrowestRow && atom.b.hint() < width.hint() &&
        kernel.columns / atom.b * atom.b == kernel.columns) {
      width = atom.b;
    }
  });
  if (width == kernel.columns) return kernel;
  KernelBuilder out(kernel.columns / width, width);
  out.splice(kernel, 0, out.kernel.row() * width + out.kernel.column());
  return pruned(out.kernel);
}

Kernel overlap_pieces(const Kernel& kernel) {
  auto columns = kernel.columns.constant();
  if (!columns || *columns < 2 || kernel.is_rowwise() || kernel.scatters() ||
      kernel.has(Code::scan_column))
    return kernel;
  int64_t width = *columns;
  for_each_index_atom(kernel, [&](const Atom& atom) {
    if (atom.kind != Atom::nonneg) return;
    if (auto start = (kernel.column() - atom.a).constant()) width = std::gcd(width, *start);
    if (auto last = (kernel.column() + atom.a).constant()) width = std::gcd(width, *last + 1);
  });
  if (width == *columns || *columns / width > kMostPieces) return kernel;
  KernelBuilder out(kernel.rows, width);
  for (int64_t start = 0; start < *columns; start += width)
    out.splice(kernel, kernel.row(), start + out.kernel.column());
  return pruned(out.kernel);
}

Kernel merge_softmax_walks(const Kernel& kernel) {
  KernelBuilder out(kernel.rows, kernel.columns);
  out.splice(kernel, kernel.row(), kernel.column(), [&](Id, Instruction& sum) -> std::optional<Id> {
    const auto& code = out.kernel.code;
    if (sum.code != Code::reduce_row || sum.math != Math::add ||
        !is_math(code[sum.operands[0]], Math::exp))
      return {};
    const Instruction& shifted = code[code[sum.operands[0]].operands[0]];
    if (!is_math(shifted, Math::sub)) return {};
    const Instruction& peak = code[shifted.operands[1]];
    if (peak.code == Code::reduce_row && peak.math == Math::max &&
        peak.operands[0] == shifted.operands[0]) {
      sum.code = Code::sum_exp;
      sum.operands = shifted.operands;
    }
    return {};
  });
  return pruned(out.kernel);
}

SplitKernel split_reductions(const Kernel& kernel, Code reduction, Expr parts,
                             const std::function<int(DType, Expr)>& new_buffer) {
  bool by_row = reduction == Code::reduce_row;
  Level level = by_row ? Level::row : Level::column;
  Expr kept = by_row ? kernel.rows : kernel.columns;
  auto position = [&](const Kernel& domain, Expr part) {
    return by_row ? domain.row() * parts + part : part * kept + domain.column();
  };

  KernelBuilder partial(kernel.rows, kernel.columns);
  std::unordered_map<Id, int> buffers;
  partial.splice(
      kernel, kernel.row(), kernel.column(), [&](Id id, Instruction& i) -> std::optional<Id> {
        if (i.code == Code::store && i.level == level) return kNone;
        if (i.code == Code::require && i.level == level) return i.operands[1];
        if (i.code != reduction && i.code != Code::sum_exp) return {};
        buffers[id] = new_buffer(i.dtype, kept * parts);
        Id value = partial.add(i);
        partial.store(buffers[id], position(kernel, Expr::variable(kPart, parts)), value, level);
        return value;
      });

  KernelBuilder total(by_row ? kept : parts, by_row ? parts : kept);
  Expr row = total.kernel.row();
  Expr column = total.kernel.column();
  auto part_of = [&](Id id) {
    return total.load(buffers[id], kernel.code[id].dtype,
                      position(total.kernel, by_row ? column : row));
  };
  total.splice(kernel, by_row ? row : 0, by_row ? 0 : column,
               [&](Id id, Instruction& i) -> std::optional<Id> {
                 if (i.code == Code::store && i.level != level) return kNone;
                 if (i.code == Code::require && i.level != level) return i.operands[1];
                 if (i.code == reduction) i.operands[0] = part_of(id);
                 if (i.code != Code::sum_exp) return {};
                 // Each part's sum is relative to that part's maximum.
                 Id gap = total.math(Math::sub, i.dtype, part_of(kernel.code[id].operands[1]),
                                     i.operands[1]);
                 i.code = Code::reduce_row;
                 i.operands = {total.math(Math::mul, i.dtype, part_of(id),
                                          total.math(Math::exp, i.dtype, gap)),
                               kNone, kNone};
                 return {};
               });
  return {pruned(partial.kernel), pruned(total.kernel)};
}

} // namespace hotpass
