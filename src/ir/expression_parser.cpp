#include "ir/expression_parser.h"

#include "symbolic/complexity.h"

namespace hotpass {
namespace {

constexpr int kDeepest = 100;         // Keeps hostile nesting off the stack.
constexpr size_t kMostTerms = 1000;   // A product of sums can grow exponentially.
constexpr int64_t kLongest = 2000;    // In atoms. It also bounds the depth of divisions.
constexpr int kMostAxes = 64;         // As in torch.
constexpr int64_t kDefaultHint = 128; // For sizes that depend on data.

} // namespace

ExpressionParser::Nested::Nested(int& depth) : depth(depth) {
  HOTPASS_CHECK(++depth <= kDeepest, "brackets nest more than ", kDeepest, " deep");
}

void ExpressionParser::symbol() {
  std::string name(in_.word());
  int64_t least = in_.accept("min") ? in_.integer() : -kUnbounded;
  int64_t hint = in_.accept("hint") ? in_.integer() : kDefaultHint;
  symbols_[name] = Expr::symbol(name, least, std::max(hint, least));
}

Expr ExpressionParser::leaf() {
  Nested nested(depth_);
  if (in_.accept("-")) return -leaf();
  if (std::isdigit(static_cast<unsigned char>(in_.peek())) != 0) return in_.integer();
  std::string_view name = in_.peek() == '(' ? "" : in_.word();
  if (in_.accept("(")) {
    Shape of = expressions(")");
    if (name.empty() && of.size() == 1) return of[0];
    if (name == "nonneg" && of.size() == 1) return nonneg(of[0]);
    if (name == "min" && of.size() == 2) return min(of[0], of[1]);
    if (name == "max" && of.size() == 2) return max(of[0], of[1]);
    fail("there is no function '", name, "' of ", of.size(), " expressions");
  }
  if (auto found = symbols_.find(name); found != symbols_.end()) return found->second;
  int id = -1;
  const char* end = name.data() + name.size();
  HOTPASS_CHECK(name[0] == 'i' && std::from_chars(name.data() + 1, end, id).ptr == end && id >= 0,
                "the symbol '", name, "' is not declared");
  return Expr::variable(id, kUnbounded);
}

Expr ExpressionParser::factor_chain() {
  Expr value = leaf();
  for (int length = 0; length < kDeepest; ++length) {
    if (in_.accept("*")) {
      Expr next = leaf();
      HOTPASS_CHECK(value.terms().size() * next.terms().size() <= kMostTerms,
                    "too large a product");
      value = value * next;
    } else if (in_.accept("//")) {
      value = value / leaf();
    } else if (in_.accept("%")) {
      value = value % leaf();
    } else {
      return value;
    }
    HOTPASS_CHECK(written_length(value) <= kLongest, "too long an expression");
  }
  fail("too long a product");
}

Expr ExpressionParser::expression() {
  Expr value = factor_chain();
  while (in_.peek() == '+' || in_.peek() == '-') {
    HOTPASS_CHECK(value.terms().size() <= kMostTerms, "too long a sum");
    bool minus = !in_.accept("+") && in_.accept("-");
    value = minus ? value - factor_chain() : value + factor_chain();
  }
  return value;
}

Shape ExpressionParser::expressions(std::string_view close) {
  Shape result;
  in_.list(close, [&] { result.push_back(expression()); });
  HOTPASS_CHECK(result.size() <= kMostAxes, "a tensor has at most ", kMostAxes, " axes");
  return result;
}

DType ExpressionParser::dtype() {
  std::string_view name = in_.word();
  auto found = dtype_named(name);
  HOTPASS_CHECK(found, "there is no dtype '", name, '\'');
  return *found;
}

} // namespace hotpass
