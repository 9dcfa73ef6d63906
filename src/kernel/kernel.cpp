#include "kernel/kernel.h"

#include <bit>

#include "support/hash.h"

namespace hotpass {
namespace {

uint64_t bits_of(Scalar number) {
  return std::visit([](auto x) { return std::bit_cast<uint64_t>(x); }, number);
}

auto fields(const Instruction& i) {
  return std::tuple(i.code, i.dtype, i.math, i.operands, i.buffer, i.expr, bits_of(i.number),
                    i.level, std::string_view(i.failure.message), i.combiner.get());
}

/// Whether just one of two conditions holds.
bool are_opposite(Expr a, Expr b) {
  const Atom* x = a.atom();
  return x != nullptr && x->kind == Atom::nonneg && less(x->a, 0) == b;
}

/// Whether `a` is a conjunction that has all the conditions of `b`.
bool implies(Expr a, Expr b) {
  if (a.terms().size() != 1 || b.terms().size() != 1 || b.constant()) return false;
  return std::ranges::all_of(b.terms()[0].factors, [&](const Atom* condition) {
    return std::ranges::count(a.terms()[0].factors, condition) != 0;
  });
}

} // namespace

bool Kernel::has(Code wanted) const {
  return std::any_of(code.begin(), code.end(),
                     [&](const Instruction& i) { return i.code == wanted; });
}

bool Kernel::scatters() const {
  return std::any_of(code.begin(), code.end(), [](const Instruction& i) { return i.scattered; });
}

Expr position_of(const Kernel& kernel, const Instruction& access) {
  const Instruction& at = kernel.code[access.operands[0]];
  return at.code == Code::index ? at.expr : Expr(std::get<int64_t>(at.number));
}

void for_each_input(const Instruction& instruction, const std::function<void(Id)>& visit) {
  for (Id operand : instruction.operands) {
    if (operand != kNone) visit(operand);
  }
  if (!instruction.expr.has_variables()) return;
  for_each_atom(instruction.expr, [&](const Atom& atom) {
    if (atom.kind == Atom::variable && atom.id >= kFirstLoaded) visit(atom.id - kFirstLoaded);
  });
}

std::optional<Expr> KernelBuilder::expr_of(Id id) const {
  const Instruction& i = kernel.code[id];
  if (i.code == Code::constant && !is_float(i.dtype)) return Expr(std::get<int64_t>(i.number));
  return i.code == Code::index ? std::optional(i.expr) : std::nullopt;
}

std::optional<Id> KernelBuilder::simplify(Instruction& i) {
  auto& [a, b, c] = i.operands;
  if (i.code == Code::index && i.expr.constant()) return constant(*i.expr.constant(), i.dtype);
  if (i.code == Code::load) {
    if (b != kNone && expr_of(b) == 0) return constant(int64_t{0}, i.dtype);
    if (b != kNone && expr_of(b) == 1) b = kNone;
    for (auto it = stores_.rbegin(); it != stores_.rend(); ++it) {
      const Instruction& store = kernel.code[*it];
      if (store.buffer != i.buffer || store.operands[0] != a) continue;
      Id stored = store.operands[1];
      return b == kNone ? stored
                        : math(Math::where, i.dtype, b, stored, constant(int64_t{0}, i.dtype));
    }
  }
  if (i.code != Code::math) return std::nullopt;
  const Instruction& first = kernel.code[a];
  if (i.math == Math::convert) {
    if (first.code == Code::constant) return constant(first.number, i.dtype);
    bool undoes = first.code == Code::math && first.math == Math::convert &&
                  is_narrow_float(i.dtype) && kernel.code[first.operands[0]].dtype == i.dtype;
    return undoes ? std::optional(first.operands[0]) : std::nullopt;
  }
  if (i.math != Math::where) return std::nullopt;
  auto condition = expr_of(a);
  if (condition == 1 || b == c) return b;
  if (condition == 0) return c;
  // The pieces of a concatenation arrive masked by the condition that selects them.
  auto is_where = [&](Id id) {
    return kernel.code[id].code == Code::math && kernel.code[id].math == Math::where;
  };
  if (is_where(b) && kernel.code[b].operands[0] == a) b = kernel.code[b].operands[1];
  if (auto inner = is_where(c) ? expr_of(kernel.code[c].operands[0]) : std::nullopt;
      inner && condition && are_opposite(*condition, *inner)) {
    c = kernel.code[c].operands[1];
  }
  // A load is zero already where its guard is false.
  const Instruction& chosen = kernel.code[b];
  const bool converts = chosen.code == Code::math && chosen.math == Math::convert;
  const Instruction& source = converts ? kernel.code[chosen.operands[0]] : chosen;
  const Id guard = source.code == Code::load ? source.operands[1] : kNone;
  bool masks_load = guard != kNone && kernel.code[c].code == Code::constant &&
                    bits_of(kernel.code[c].number) == 0 &&
                    (guard == a || (condition && implies(expr_of(guard).value_or(1), *condition)));
  return masks_load ? std::optional(b) : std::nullopt;
}

Id KernelBuilder::add(Instruction instruction) {
  if (auto simpler = simplify(instruction)) return *simpler;
  auto id = static_cast<Id>(kernel.code.size());
  if (instruction.code == Code::store) {
    stores_.push_back(id);
  } else {
    uint64_t key = mix(mix(static_cast<int>(instruction.code), instruction.buffer),
                       mix(instruction.expr.hash(), bits_of(instruction.number)));
    for (Id operand : instruction.operands) key = mix(key, operand);
    for (auto [it, end] = known_.equal_range(key); it != end; ++it) {
      if (fields(kernel.code[it->second]) == fields(instruction)) return it->second;
    }
    known_.emplace(key, id);
  }
  kernel.code.push_back(std::move(instruction));
  return id;
}

Id KernelBuilder::constant(Scalar number, DType dtype) {
  return add({.code = Code::constant, .dtype = dtype, .number = convert(number, dtype)});
}

Id KernelBuilder::index(Expr e, DType dtype) {
  return add({.code = Code::index, .dtype = dtype, .expr = e});
}

Id KernelBuilder::math(Math math, DType dtype, Id a, Id b, Id c) {
  return add({.code = Code::math, .dtype = dtype, .math = math, .operands = {a, b, c}});
}

Id KernelBuilder::load(int buffer, DType dtype, Expr position, Expr guard) {
  return add(
      {.code = Code::load,
       .dtype = dtype,
       .operands = {index(position), guard == 1 ? kNone : index(guard, DType::boolean), kNone},
       .buffer = buffer});
}

void KernelBuilder::store(int buffer, Expr position, Id value, Level level) {
  add({.code = Code::store,
       .dtype = kernel.code[value].dtype,
       .operands = {index(position), value, kNone},
       .buffer = buffer,
       .level = level});
}

std::vector<Id> KernelBuilder::splice(const Kernel& other, Expr row, Expr column,
                                      const Edit& edit) {
  std::vector<Id> moved;
  Substitution translate([&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind != Atom::variable || atom.id == kPart) return std::nullopt;
    if (atom.id < kFirstLoaded) return atom.id == kRow ? row : column;
    return Expr::variable(kFirstLoaded + moved[atom.id - kFirstLoaded], atom.a);
  });
  for (Instruction instruction : other.code) {
    for (Id& operand : instruction.operands) operand = operand == kNone ? kNone : moved[operand];
    // An edit that drops an instruction drops its inputs too, so it comes before their translation.
    std::optional<Id> replacement =
        edit ? edit(static_cast<Id>(moved.size()), instruction) : std::nullopt;
    if (!replacement) instruction.expr = translate(instruction.expr);
    moved.push_back(replacement ? *replacement : add(std::move(instruction)));
  }
  return moved;
}

std::vector<int> buffers_of(const Kernel& kernel) {
  std::vector<int> buffers;
  for (const Instruction& i : kernel.code) {
    if (i.is_access() && std::ranges::count(buffers, i.buffer) == 0) buffers.push_back(i.buffer);
  }
  return buffers;
}

size_t batch_capacity(const Kernel& kernel) {
  constexpr size_t kAddresses = 448; // A launch takes 4 KiB, and sizes need some.
  return kAddresses / std::max<size_t>(buffers_of(kernel).size(), 1);
}

Kernel pruned(const Kernel& kernel) {
  std::vector<bool> live(kernel.code.size());
  for (size_t id = live.size(); id-- > 0;) {
    live[id] = live[id] || kernel.code[id].is_sink();
    if (live[id]) for_each_input(kernel.code[id], [&](Id input) { live[input] = true; });
  }
  KernelBuilder out(kernel.rows, kernel.columns);
  out.splice(kernel, kernel.row(), kernel.column(),
             [&](Id id, Instruction&) { return live[id] ? std::nullopt : std::optional(kNone); });
  return std::move(out.kernel);
}

} // namespace hotpass
