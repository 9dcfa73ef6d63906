#pragma once

#include <map>

#include "ir/scanner.h"

namespace hotpass {

/// Reads what the text forms of graphs and of kernels have in common.
class ExpressionParser {
protected:
  explicit ExpressionParser(Scanner in) : in_(in) {}

  /// Counts one level of brackets for as long as it lives.
  struct Nested {
    explicit Nested(int& depth);
    ~Nested() { --depth; }
    int& depth;
  };

  /// The rest of a declaration, after the word `symbol`.
  void symbol();
  /// A number, a name, a function or an expression in brackets. Variables get no extent.
  Expr leaf();
  Expr expression();
  Shape expressions(std::string_view close);
  DType dtype();

  Scanner in_;
  int depth_ = 0;

private:
  Expr factor_chain();

  std::map<std::string, Expr, std::less<>> symbols_;
};

} // namespace hotpass
