#include "kernel/text.h"

#include "ir/expression_parser.h"
#include "ir/text.h"
#include "kernel/verify.h"

namespace hotpass {
namespace {

constexpr std::string_view kCodeNames[] = {
    "constant",    "index",      "argument", "math",          "load",     "random",
    "require",     "reduce_row", "sum_exp",  "reduce_column", "tuple",    "scan_row",
    "scan_column", "member",     "store",    "input",         "row",      "chunk",
    "lane",        "part",       "size",     "quotient",      "remainder"};
static_assert(std::size(kCodeNames) == static_cast<size_t>(Code::remainder) + 1);

constexpr int kLargestNumber = 1 << 30; // Of an instruction or a buffer.

bool has_expression(Code code) { return code == Code::index || code == Code::argument; }

/// The variables of `e` but for the kernel's row and column, by id, with their extents.
std::map<int, Expr> other_variables(const Kernel& kernel, Expr e) {
  std::map<int, Expr> found;
  for_each_atom(e, [&](const Atom& atom) {
    if (atom.kind == Atom::variable && Expr(atom) != kernel.row() && Expr(atom) != kernel.column())
      found.emplace(atom.id, atom.a);
  });
  return found;
}

void collect_expressions(const Kernel& kernel, Shape& found) {
  found.insert(found.end(), {kernel.rows, kernel.columns});
  for (const Instruction& i : kernel.code) {
    found.push_back(i.expr);
    for (auto [id, extent] : other_variables(kernel, i.expr)) found.push_back(extent);
    if (i.combiner) collect_expressions(*i.combiner, found);
  }
}

class KernelParser : ExpressionParser {
public:
  explicit KernelParser(std::string_view text) : ExpressionParser(Scanner(text, ';')) {}

  Kernel read() {
    try {
      while (in_.accept("symbol")) symbol();
      Kernel result = kernel();
      HOTPASS_CHECK(in_.at_end(), "expected an instruction");
      return result;
    } catch (const Error& error) {
      fail("line ", in_.line(), ": ", error.what());
    }
  }

private:
  /// The number in a name such as `v12`.
  int numbered(char letter) {
    std::string_view name = in_.word();
    int number = -1;
    const char* end = name.data() + name.size();
    HOTPASS_CHECK(name[0] == letter && std::from_chars(name.data() + 1, end, number).ptr == end &&
                      number >= 0 && number <= kLargestNumber,
                  "expected a name such as ", letter, "0 but got '", name, '\'');
    return number;
  }

  /// Whether an operand comes next, and not the start of another instruction.
  bool has_operand() const {
    Scanner ahead = in_;
    return ahead.peek() == 'v' && !ahead.word().empty() && ahead.peek() != ':';
  }

  Expr size() {
    Expr e = expression();
    HOTPASS_CHECK(!e.has_variables(), "a size has no variables");
    return e;
  }

  Kernel kernel() {
    Nested nested(depth_);
    Kernel result;
    in_.expect("kernel");
    in_.expect("[");
    result.rows = size();
    in_.expect(",");
    result.columns = size();
    in_.expect("]");
    while (in_.peek() == 'v') {
      HOTPASS_CHECK(numbered('v') == std::ssize(result.code), "expected v", result.code.size());
      result.code.push_back(instruction(result));
    }
    return result;
  }

  void operation(Instruction& i) {
    std::string_view word = in_.word();
    size_t dot = word.find('.');
    const auto* code = std::ranges::find(kCodeNames, word.substr(0, dot));
    auto math = dot == std::string_view::npos ? Math::second : math_named(word.substr(dot + 1));
    HOTPASS_CHECK(code != std::end(kCodeNames) && math, "there is no instruction '", word, '\'');
    i.code = static_cast<Code>(code - std::begin(kCodeNames));
    i.math = *math;
  }

  Expr position(const Kernel& owner) {
    Expr e = expression();
    std::map<int, Expr> extents{{kRow, owner.rows}, {kColumn, owner.columns}};
    while (in_.accept("for")) {
      int id = numbered('i');
      in_.expect("<");
      extents[id] = size();
    }
    return Substitution([&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind != Atom::variable) return std::nullopt;
      HOTPASS_CHECK(extents.contains(atom.id), "i", atom.id, " has no extent");
      return Expr::variable(atom.id, extents[atom.id]);
    })(e);
  }

  Instruction instruction(const Kernel& owner) {
    Instruction i;
    in_.expect(":");
    i.dtype = dtype();
    in_.expect("=");
    operation(i);
    if (in_.accept("#")) i.buffer = static_cast<int>(in_.integer(0, kLargestNumber));
    if (i.code == Code::constant) i.number = in_.number();
    if (has_expression(i.code)) i.expr = position(owner);
    for (Id& operand : i.operands) operand = has_operand() ? numbered('v') : kNone;
    if (in_.accept("per")) {
      i.level = in_.accept("row") ? Level::row : Level::column;
      if (i.level == Level::column) in_.expect("column");
    }
    i.scattered = in_.accept("scattered");
    if (in_.accept("else")) i.failure = {in_.string(), in_.accept("bounds")};
    if (in_.accept("with the combiner")) {
      i.combiner = std::make_shared<const Kernel>(kernel());
      in_.expect("end");
    }
    return i;
  }
};

} // namespace

std::string to_string(Code code) { return std::string(kCodeNames[static_cast<int>(code)]); }

std::string to_string(const Kernel& kernel) {
  constexpr std::string_view kLevels[] = {"", " per row", " per column"};
  std::string text = str("kernel [", kernel.rows, ", ", kernel.columns, "]\n");
  for (size_t id = 0; id < kernel.code.size(); ++id) {
    const Instruction& i = kernel.code[id];
    text += str("  v", id, ": ", i.dtype, " = ", i.code);
    if (i.math != Math::second) text += str('.', i.math);
    if (i.buffer >= 0) text += str(" #", i.buffer);
    if (i.code == Code::constant) text += str(' ', i.number);
    if (has_expression(i.code)) text += str(' ', i.expr);
    for (auto [variable, extent] : other_variables(kernel, i.expr))
      text += str(" for i", variable, " < ", extent);
    for (Id operand : i.operands) text += operand == kNone ? "" : str(" v", operand);
    text += str(kLevels[static_cast<int>(i.level)], i.scattered ? " scattered" : "");
    if (i.code == Code::require)
      text += str(" else ", string_literal(i.failure.message),
                  i.failure.is_index_error ? " bounds" : "");
    text += '\n';
    if (i.combiner) text += str("  with the combiner ", *i.combiner, "  end\n");
  }
  return text;
}

std::string to_standalone_string(const Kernel& kernel) {
  Shape expressions;
  collect_expressions(kernel, expressions);
  return declare_symbols(expressions) + to_string(kernel);
}

Kernel parse_kernel(std::string_view text) {
  Kernel kernel = KernelParser(text).read();
  verify(kernel);
  return kernel;
}

} // namespace hotpass
