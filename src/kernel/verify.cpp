// What legal kernel IR is.

#include "kernel/verify.h"

#include "ir/verify.h"
#include "kernel/scan.h"
#include "kernel/text.h"

namespace hotpass {
namespace {

bool is_combining(Math math) {
  return math == Math::add || math == Math::mul || math == Math::min || math == Math::max;
}

bool is_scan_code(Code code) { return code == Code::scan_row || code == Code::scan_column; }

class KernelVerifier {
public:
  explicit KernelVerifier(const Kernel& kernel)
      : kernel_(kernel), is_hook_(kernel.has(Code::input)) {}

  void run() {
    for (; id_ < std::ssize(kernel_.code); ++id_) {
      const Instruction& i = kernel_.code[id_];
      verify_inputs(i);
      verify_fields(i);
      verify_code(i);
      verify_level(i);
    }
  }

private:
  void expect(bool holds, std::string_view rule) const {
    HOTPASS_CHECK(holds, "v", id_, ": a ", kernel_.code[id_].code, " instruction ", rule);
  }

  const Instruction& operand(size_t k) const { return kernel_.code[kernel_.code[id_].operands[k]]; }

  size_t expect_operands(size_t least, size_t most) const {
    const auto& operands = kernel_.code[id_].operands;
    size_t count = std::ranges::find(operands, kNone) - operands.begin();
    bool has_gap = count + std::ranges::count(operands, kNone) != operands.size();
    expect(!has_gap && count >= least && count <= most, "has another number of operands");
    return count;
  }

  void verify_inputs(const Instruction& i) const {
    for_each_input(i, [&](Id input) {
      expect(input >= 0 && input < id_, "reads only earlier instructions");
      const Code code = kernel_.code[input].code;
      expect(code != Code::store, "does not read a store");
      expect(code != Code::tuple || i.code == Code::tuple || is_scan_code(i.code),
             "does not read a tuple");
      expect(!is_scan_code(code) || i.code == Code::member, "reads a scan through its members");
    });
    for_each_atom(i.expr, [&](const Atom& atom) {
      if (atom.kind != Atom::variable) return;
      expect(i.code == Code::index && atom.id != kLane, "has no such variable");
      expect(atom.id < kFirstLoaded || !is_float(kernel_.code[atom.id - kFirstLoaded].dtype),
             "takes only integers for its variables");
    });
  }

  void verify_fields(const Instruction& i) const {
    const bool is_numbered = i.is_access() || i.code == Code::input || i.code == Code::member;
    expect((i.buffer >= 0) == is_numbered, is_numbered ? "has a number" : "has no number");
    expect(i.level == Level::element || i.is_sink(), "has no level");
    expect(!i.scattered || i.code == Code::store, "is not scattered");
    expect((i.combiner != nullptr) == is_scan_code(i.code), "has a combiner just if it is a scan");
  }

  /// `guard` is the position of the operand that may be one.
  void verify_access(size_t guard) const {
    const bool is_guarded = expect_operands(guard, guard + 1) > guard;
    expect((operand(0).code == Code::index || operand(0).code == Code::constant) &&
               operand(0).dtype == DType::i64,
           "takes an index or a constant for its position");
    expect(!is_guarded || operand(guard).dtype == DType::boolean, "takes a bool for its guard");
  }

  void verify_math(const Instruction& i) const {
    std::vector<DType> dtypes(expect_operands(info(i.math).arity, info(i.math).arity));
    for (size_t k = 0; k < dtypes.size(); ++k) dtypes[k] = operand(k).dtype;
    const std::string_view rule = broken_dtype_rule(i.math, dtypes, i.dtype);
    expect(rule.empty(), rule);
  }

  void verify_scan(const Instruction& scan) const {
    expect_operands(1, 1);
    expect(operand(0).code == Code::tuple, "takes a tuple");
    verify(*scan.combiner);
    const std::vector<Id> members = tuple_of(kernel_.code, id_);
    const int count = static_cast<int>(members.size());
    std::vector<bool> is_stored(count);
    for (const Instruction& i : scan.combiner->code) {
      if (i.code == Code::constant || i.code == Code::math) continue;
      expect((i.code == Code::input && i.buffer < 2 * count) ||
                 (i.code == Code::store && i.buffer < count),
             "has a combiner that only computes one tuple from two");
      expect(i.dtype == kernel_.code[members[i.buffer % count]].dtype,
             "has a combiner with the dtypes of its members");
      if (i.code == Code::store) is_stored[i.buffer] = true;
    }
    expect(std::ranges::count(is_stored, false) == 0, "has a combiner that gives every member");
  }

  void verify_code(const Instruction& i) const {
    switch (i.code) {
    case Code::constant:
      expect_operands(0, 0);
      return expect(std::holds_alternative<double>(i.number) == is_float(i.dtype),
                    "has a number of its dtype");
    case Code::index:
    case Code::argument: expect_operands(0, 0); return expect(!is_float(i.dtype), "gives no float");
    case Code::input: expect_operands(0, 0); return;
    case Code::math: return verify_math(i);
    case Code::load: return verify_access(1);
    case Code::store:
      verify_access(2);
      expect(i.operands[2] == kNone || is_hook_, "has a guard only in a hook");
      expect(i.math == Math::second || is_combining(i.math), "overwrites or combines");
      return expect(operand(1).dtype == i.dtype, "has the dtype of its value");
    case Code::random:
      expect_operands(3, 3);
      return expect(i.dtype == DType::f32 && operand(0).dtype == DType::i64,
                    "gives an f32 from an i64 key");
    case Code::require:
      expect_operands(2, 2);
      return expect(operand(0).dtype == DType::boolean && operand(1).dtype == i.dtype,
                    "takes a bool and a value of its dtype");
    case Code::sum_exp:
      expect_operands(2, 2);
      expect(operand(1).code == Code::reduce_row && operand(1).math == Math::max,
             "takes the row's maximum");
      return expect(is_float(i.dtype) && operand(0).dtype == i.dtype, "sums floats of its dtype");
    case Code::reduce_row:
    case Code::reduce_column:
      expect_operands(1, 1);
      expect(is_combining(i.math), "is by add, mul, min or max");
      return expect(operand(0).dtype == i.dtype && size_of(i.dtype) >= 4,
                    "keeps a dtype of at least 32 bits");
    case Code::tuple:
      expect(expect_operands(1, 2) == 1 || operand(1).code == Code::tuple, "extends a tuple");
      return expect(operand(0).code != Code::tuple && operand(0).dtype == i.dtype,
                    "has the dtype of its member");
    case Code::scan_row:
    case Code::scan_column: return verify_scan(i);
    case Code::member: {
      expect_operands(1, 1);
      expect(is_scan_code(operand(0).code), "takes a scan");
      const std::vector<Id> members = tuple_of(kernel_.code, i.operands[0]);
      return expect(i.buffer < std::ssize(members) &&
                        kernel_.code[members[i.buffer]].dtype == i.dtype,
                    "names a member of its dtype");
    }
    case Code::row:
    case Code::chunk:
    case Code::lane:
    case Code::part:
    case Code::size:
    case Code::quotient:
    case Code::remainder: return expect(false, "comes only from lowering");
    }
  }

  /// What is done once for a row must not differ along it. A hook's reductions cover only a strip,
  /// so their positions may.
  void verify_level(const Instruction& i) {
    Varies varies{uses_variable(i.expr, kRow) || i.code == Code::scan_column,
                  uses_variable(i.expr, kColumn) || i.code == Code::scan_row};
    for_each_input(i, [&](Id input) {
      varies.by_row |= varies_[input].by_row;
      varies.by_column |= varies_[input].by_column;
    });
    varies.by_column &= i.code != Code::reduce_row && i.code != Code::sum_exp;
    varies.by_row &= i.code != Code::reduce_column;
    varies_.push_back(varies);
    if (is_hook_) return;
    expect(i.level != Level::row || !varies.by_column, "per row does not vary along the row");
    expect(i.level != Level::column || !varies.by_row, "per column does not vary along the column");
  }

  struct Varies {
    bool by_row, by_column;
  };

  const Kernel& kernel_;
  bool is_hook_;
  Id id_ = 0;
  std::vector<Varies> varies_;
};

} // namespace

void verify(const Kernel& kernel) { KernelVerifier(kernel).run(); }

void verify_generated(const Kernel& kernel) {
  try {
    verify(kernel);
  } catch (const Error& error) {
    fail<InternalError>(error.what(), ", in\n", to_standalone_string(kernel));
  }
}

} // namespace hotpass
