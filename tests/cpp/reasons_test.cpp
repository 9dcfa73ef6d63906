// What the compiler says of the work that it leaves undone.

#include "graphs.h"
#include "program/compilation.h"

namespace hotpass {
namespace {

std::string function_of(std::string_view body) {
  return with_types(
      str("func @main(%a: $X, %i: $I) {", body, " return (%y) }"),
      {{'X', "f32[64, 64]{64, 1}"}, {'R', "f32[64]{1}"}, {'I', "i64[64, 64]{64, 1}"}});
}

std::string optimized_text(std::string_view body) {
  return to_string(optimize(parse_module(function_of(body)), test_options()));
}

TEST(Reasons, ARuleSaysWhyItRefused) {
  std::string text = optimized_text("%y: $X = aten.addmm.default(%a, %a, %a, 1, 1)");
  EXPECT_NE(text.find(R"(refused "it adds more than a row")"), std::string::npos) << text;
  EXPECT_EQ(to_string(parse_module(text)), text);
}

TEST(Reasons, TheFallbackGetsOnlyWhatNoRuleTakes) {
  std::string taken = optimized_text(R"(%y: $X = aten.sin.default(%a) else "python.0")");
  EXPECT_NE(taken.find("= sin("), std::string::npos) << taken;
  std::string left =
      optimized_text(R"(%y: $X = aten.sin.default(%a) refused "off" else "python.0")");
  EXPECT_NE(left.find(R"(python.0(%0) from "aten.sin.default")"), std::string::npos) << left;
}

TEST(Reasons, AKernelSaysWhyItIsApart) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {"%y: $X = aten.sin.default(%a)", ""},
      {"%m: $X = aten.mm.default(%a, %a) %y: $X = aten.sin.default(%m)",
       "that one is not generated code"},
      {"%s: $X = aten.scatter_add.default(%a, 0, %i, %a) %y: $X = aten.sin.default(%s)",
       "one of them writes to places that data decides"},
      {"%s: $X = aten.cumsum.default(%a, 1, none) %y: $X = aten.flip.default(%s, [0])",
       "it needs elements that other threads of that kernel compute"},
      {R"(%s: $R = aten.sum.dim_IntList(%a, [1], false, none) my.log(%i) effect
          %y: $R = aten.sin.default(%s))",
       "other work has to run between them"},
  };
  for (auto [body, reason] : cases) {
    Program program = Compilation(function_of(body), test_options()).forward();
    EXPECT_EQ(program.actions.back().summary.reason, reason) << program.listing;
  }
}

} // namespace
} // namespace hotpass
