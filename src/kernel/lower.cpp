#include "kernel/lower.h"

namespace hotpass {
namespace {

class Lowering {
public:
  Lowering(const Kernel& kernel, int lanes, DType index_type)
      : kernel_(kernel), out_(kernel.rows, kernel.columns), type_(index_type), lanes_(lanes),
        lane_(Expr::variable(kLane, lanes)),
        by_chunks_(kColumn,
                   lanes * Expr::variable(kColumn, ceil_div(kernel.columns, lanes)) + lane_) {}

  LoweredKernel run() {
    result_.rows = integer(kernel_.rows);
    result_.columns = integer(kernel_.columns);
    for (const Instruction& instruction : kernel_.code) {
      moved_.push_back(instruction.code == Code::index ? kNone : translate(instruction));
    }
    result_.lanes = lanes_;
    result_.index_type = type_;
    result_.has_tail = !proves_multiple(kernel_.columns, lanes_);
    return std::move(result_);
  }

private:
  /// Adds an instruction, and works out what it varies with.
  Id add(Instruction instruction, Access access = Access::uniform) {
    // Loads from one first position differ if their other lanes do.
    if (access != Access::uniform) instruction.number = static_cast<int64_t>(access);
    Id id = out_.add(instruction);
    while (result_.code.size() < out_.kernel.code.size()) {
      Operation op{out_.kernel.code[result_.code.size()]};
      for_each_input(op, [&](Id input) {
        op.by_row |= result_.code[input].by_row;
        op.by_column |= result_.code[input].by_column;
        op.by_lane |= result_.code[input].by_lane;
      });
      if (op.is_access()) op.access = access;
      bool spans_lanes = op.access != Access::uniform || op.code == Code::lane ||
                         op.code == Code::tuple || op.code == Code::reduce_column;
      op.by_row = (op.by_row || op.code == Code::row || op.code == Code::scan_column) &&
                  op.code != Code::reduce_column;
      op.by_lane |= spans_lanes;
      op.by_column |= spans_lanes || op.code == Code::chunk ||
                      (op.code == Code::store && op.level != Level::row);
      if (op.code == Code::reduce_row || op.code == Code::sum_exp)
        op.by_column = op.by_lane = false;
      result_.code.push_back(std::move(op));
    }
    return id;
  }

  Id math(Math math, Id a, Id b = kNone, Id c = kNone) {
    DType dtype = is_comparison(math) ? DType::boolean : result_.code[c == kNone ? a : c].dtype;
    return add({.code = Code::math, .dtype = dtype, .math = math, .operands = {a, b, c}});
  }

  Id to(DType dtype, Id value) {
    if (result_.code[value].dtype == dtype) return value;
    return add({.code = Code::math,
                .dtype = dtype,
                .math = Math::convert,
                .operands = {value, kNone, kNone}});
  }

  Id divide(const Atom& atom) {
    bool wants_quotient = atom.kind == Atom::floor_div;
    Id a = integer(atom.a);
    if (atom.b.range().low < 0 || atom.b.has_variables()) {
      Id b = integer(atom.b);
      Id rest = math(Math::rem, a, b);
      Id wrong = math(Math::bit_and, math(Math::ne, rest, integer(0)),
                      math(Math::lt, math(Math::bit_xor, rest, b), integer(0)));
      return wants_quotient ? math(Math::sub, math(Math::div, a, b), to(type_, wrong))
                            : math(Math::where, wrong, math(Math::add, rest, b), rest);
    }
    Id b = integer(max(atom.b, 1));
    auto unsigned_op = [&](Code code, Id x) {
      return add({.code = code, .dtype = type_, .operands = {x, b, kNone}});
    };
    if (proves_nonneg(atom.a))
      return unsigned_op(wants_quotient ? Code::quotient : Code::remainder, a);
    // For a negative a, floor(a / b) is ~(~a / b).
    Id sign = math(Math::shift_right, a, integer(8 * size_of(type_) - 1));
    Id quotient =
        math(Math::bit_xor, unsigned_op(Code::quotient, math(Math::bit_xor, a, sign)), sign);
    return wants_quotient ? quotient : math(Math::sub, a, math(Math::mul, quotient, b));
  }

  Id integer(const Atom& atom) {
    constexpr Code kVariables[] = {Code::row, Code::chunk, Code::part, Code::lane};
    switch (atom.kind) {
    case Atom::variable:
      if (atom.id >= kFirstLoaded) return to(type_, moved_[atom.id - kFirstLoaded]);
      return add({.code = kVariables[atom.id], .dtype = type_});
    case Atom::min: return math(Math::min, integer(atom.a), integer(atom.b));
    case Atom::max: return math(Math::max, integer(atom.a), integer(atom.b));
    case Atom::nonneg: return to(type_, condition(Expr(atom)));
    default: return divide(atom);
    }
  }

  Id integer(Expr e) {
    if (auto found = integers_.find(e); found != integers_.end()) return found->second;
    return integers_[e] = e.has_variables() ? sum(e) : fixed(e);
  }

  /// What has no variables is worked out once, on the host.
  Id fixed(Expr e) {
    if (auto number = e.constant()) return add({.dtype = type_, .number = convert(*number, type_)});
    return parameter(e);
  }

  Id parameter(Expr e) {
    result_.sizes.push_back(e);
    return add(
        {.code = Code::size, .dtype = type_, .buffer = static_cast<int>(result_.sizes.size()) - 1});
  }

  Id sum(Expr e) {
    if (const Atom* atom = e.atom()) return integer(*atom);
    Expr rest = 0;
    std::vector<Id> terms;
    for (const Term& term : e.terms()) {
      Expr scale = term.coefficient;
      Id value = kNone;
      for (const Atom* factor : term.factors) {
        if (!factor->has_variables) {
          scale = scale * Expr(*factor);
        } else {
          value = value == kNone ? integer(Expr(*factor))
                                 : math(Math::mul, value, integer(Expr(*factor)));
        }
      }
      if (value == kNone) {
        rest = rest + scale;
      } else {
        terms.push_back(scale == 1 ? value : math(Math::mul, value, integer(scale)));
      }
    }
    if (rest != 0) terms.insert(terms.begin(), integer(rest));
    // What varies least is added first, so that the start of the sum leaves the inner loop.
    auto pace = [&](Id id) {
      return std::tuple(result_.code[id].by_lane, result_.code[id].by_column,
                        result_.code[id].by_row);
    };
    std::stable_sort(terms.begin(), terms.end(), [&](Id a, Id b) { return pace(a) < pace(b); });
    Id total = terms[0];
    for (size_t k = 1; k < terms.size(); ++k) total = math(Math::add, total, terms[k]);
    return total;
  }

  Id condition(Expr e) {
    const Term* term = e.terms().size() == 1 ? e.terms().data() : nullptr;
    if (term == nullptr || term->coefficient != 1 || !e.has_variables() ||
        std::any_of(term->factors.begin(), term->factors.end(),
                    [](auto* f) { return f->kind != Atom::nonneg; })) {
      return to(DType::boolean, integer(e));
    }
    Id all = kNone;
    for (const Atom* factor : term->factors) {
      Id holds = math(Math::le, integer(0), integer(factor->a));
      all = all == kNone ? holds : math(Math::bit_and, all, holds);
    }
    return all;
  }

  /// What stands for an instruction of the kernel. An index is lowered when it is first used.
  Id value(Id old) {
    if (old == kNone || kernel_.code[old].code != Code::index)
      return old == kNone ? kNone : moved_[old];
    const Instruction& index = kernel_.code[old];
    Expr e = by_chunks_(index.expr);
    return index.dtype == DType::boolean ? condition(e) : to(index.dtype, integer(e));
  }

  Expr position_of(Id old) {
    const Instruction& i = kernel_.code[old];
    return i.code == Code::index ? by_chunks_(i.expr) : Expr(std::get<int64_t>(i.number));
  }

  Id access(Instruction i) {
    Expr position = position_of(i.operands[0]);
    Expr first = Substitution(kLane, 0)(position);
    i.operands[1] = value(i.operands[1]);
    i.operands[2] = value(i.operands[2]);
    Access kind = Access::scattered;
    bool moves = uses_variable(position, kColumn) || position != first;
    bool lanes_agree = true;
    for_each_input({.expr = position}, [&](Id loaded) {
      moves |= result_.code[moved_[loaded]].by_column;
      lanes_agree &= !result_.code[moved_[loaded]].by_lane;
    });
    if (lanes_agree && moves && position - first == lane_) {
      kind = proves_multiple(first, std::min(lanes_, 16 / size_of(i.dtype))) ? Access::aligned
                                                                             : Access::contiguous;
    } else if (lanes_agree && position == first &&
               (i.operands[1] == kNone || !result_.code[i.operands[1]].by_lane)) {
      kind = Access::uniform;
    }
    i.operands[0] = integer(kind == Access::scattered ? position : first);
    // A store rounds by itself.
    if (const Operation* stored = i.code == Code::store ? &result_.code[i.operands[1]] : nullptr;
        stored != nullptr && stored->code == Code::math && stored->math == Math::convert &&
        is_narrow_float(i.dtype)) {
      i.operands[1] = stored->operands[0];
    }
    return add(i, kind);
  }

  /// Whether an f32 value is a number that the 16-bit `dtype` holds exactly.
  bool fits(Id old, DType dtype, int depth = 2) const {
    const Instruction& i = kernel_.code[old];
    if (i.code == Code::constant) return convert(i.number, dtype) == i.number;
    if (i.code != Code::math) return false;
    if (i.math == Math::convert) return kernel_.code[i.operands[0]].dtype == dtype;
    auto chooses = [&](int a, int b) {
      return depth > 0 && fits(i.operands[a], dtype, depth - 1) &&
             fits(i.operands[b], dtype, depth - 1);
    };
    return i.math == Math::where ? chooses(1, 2)
                                 : (i.math == Math::max || i.math == Math::min) && chooses(0, 1);
  }

  /// Whether it rounds what needs no rounding, as after a ReLU, or widens the f32 that this leaves.
  bool changes_nothing(const Instruction& i) const {
    if (i.code != Code::math || i.math != Math::convert) return false;
    const Id source = moved_[i.operands[0]];
    return source != kNone && result_.code[source].dtype == DType::f32 &&
           (i.dtype == DType::f32 || (is_half(i.dtype) && fits(i.operands[0], i.dtype)));
  }

  Id translate(Instruction i) {
    if (i.is_access()) return access(i);
    if (changes_nothing(i)) return value(i.operands[0]);
    if (i.code == Code::argument) return to(i.dtype, parameter(i.expr));
    if (i.code == Code::random) {
      i.operands = {value(i.operands[0]), integer(position_of(i.operands[1])),
                    integer(position_of(i.operands[2]))};
    } else {
      for (Id& operand : i.operands) operand = value(operand);
    }
    return add(i);
  }

  const Kernel& kernel_;
  KernelBuilder out_;
  DType type_;
  int lanes_;
  Expr lane_;
  Substitution by_chunks_;
  LoweredKernel result_;
  std::vector<Id> moved_;
  std::unordered_map<Expr, Id> integers_;
};

} // namespace

LoweredKernel lower(const Kernel& kernel, int lanes, DType index_type) {
  return Lowering(kernel, lanes, index_type).run();
}

Expr index_magnitude(const Kernel& kernel) {
  Expr most = max(kernel.rows, kernel.columns);
  for (const Instruction& i : kernel.code) {
    if (i.code == Code::index) most = max(most, magnitude(i.expr));
    if (!i.is_access()) continue;
    if (const Instruction& at = kernel.code[i.operands[0]]; at.code == Code::constant)
      most = max(most, std::get<int64_t>(at.number));
  }
  return most;
}

} // namespace hotpass
