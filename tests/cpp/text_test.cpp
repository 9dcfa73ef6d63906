// The parser and the printer, and the whole compiler on text that nobody meant.

#include <random>

#include "graphs.h"
#include "program/compilation.h"

namespace hotpass {
namespace {

// If anything converted to an argument, this would pass for a sentinel and confuse range
// algorithms.
static_assert(!std::sentinel_for<int64_t, std::vector<Device>::iterator>);
static_assert(!std::is_convertible_v<Device*, Argument>);

constexpr std::string_view kEveryForm = R"(symbol s0 min 2 hint 16
symbol u0 hint 128

func @main(%0: int(s0), %1: float, %2: object, %3: bf16[s0, 8]{16, 1}+(4)@cuda:0) tangents(%4: f32[]{}@cpu) {
  %5: i64[s0]@cpu = index(((i0 // 3) + nonneg(i0 - 2))) from "aten.arange.default" at "a \"b\".py:1"
  %6: f32[4]{1}@cpu = held(object(3))
  %7: int(u0), %8: none, %9: f32[4]{1}@cpu = my.op.default(%6, [%1, [none, true]], -0.0, 1e-05, -inf, nan, "a\\\n") effect random inplace [0]
  %10: object = python.1(%2, dtype(f16), device(cuda:1), layout(strided), format(preserve), (2*u0 - 1), -9223372036854775808) backward aliases recompute save
  check((nonneg(u0)), "negative")
  return (%9, none, 3, ((s0 // 2))) gradients (none, none, none, %4)
}
)";

std::string reprinted(std::string_view text) { return to_string(parse_module(text)); }

std::vector<std::string> front_end_graphs() {
  return {layer_norm_graph("cpu"), softmax_graph("cuda:0"), cross_entropy_graph("cpu"),
          mlp_graph("cuda:0"),     calls_graph(),           table_update_graph("cpu")};
}

/// The text after each pass, which has the primitives.
std::vector<std::string> stages_of(const std::string& text) {
  std::vector<std::string> stages;
  Compilation compilation(text, test_options(), [&](std::string_view, const Graph& graph) {
    stages.push_back(to_string(graph));
  });
  return stages;
}

TEST(Text, PrintsWhatItRead) { EXPECT_EQ(reprinted(kEveryForm), kEveryForm); }

TEST(Text, ReadsBackEveryStage) {
  for (const std::string& text : front_end_graphs()) {
    for (const std::string& stage : stages_of(text)) EXPECT_EQ(reprinted(stage), stage);
  }
}

TEST(Text, ErrorsGiveTheLineAndTheReason) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {"%y: $X = neg(%z)", "%z is not defined"},
      {"%x: $X = neg(%x)", "%x is defined twice"},
      {"%y: f33[4]@cpu = neg(%x)", "there is no dtype 'f33'"},
      {"%y: f32[n]@cpu = neg(%x)", "the symbol 'n' is not declared"},
      {"%y: f32[4]{1, 1}@cpu = neg(%x)", "each size needs one stride"},
      {"%y: f32[-4]@cpu = constant(0.0)", "a constant node has no negative sizes or strides"},
      {"%y: f32[i0]@cpu = constant(0.0)", "a constant node has no coordinates in its types"},
      {"%y: i64[4]@cpu = index((i1))", "there is no coordinate i1 here"},
      {"%y: $X = negate(%x)", "there is no operator 'negate'"},
      {"%y: $X = add(%x)", "a pointwise node has 2 operands, 0 arguments and 1 results"},
      {"%y: f32[5]@cpu = neg(%x)", "a pointwise node has operands of its own sizes"},
      {"%y: f32[1]@cpu = reduce.add(%x, [1])", "a reduce node names axes of its operand"},
      {"%y: $X = my.op(%x; 1)", "expected ')' before '; 1)'"},
      {"my.op(99999999999999999999)", "expected a number of at most 64 bits before '9999"},
      {"my.op((4611686018427387904 * 4))", "a size exceeds 64 bits"},
      {"my.op(\"text)", "a string has no end"},
  };
  for (auto [statement, reason] : cases) {
    std::string text =
        with_types(str("# A comment.\nfunc @main(%x: $X) {\n", statement, "\nreturn ()}"),
                   {{'X', "f32[4]{1}"}});
    std::string error = error_of([&] { parse_module(text); });
    EXPECT_TRUE(error.starts_with(str("line 3: ", reason))) << error;
  }
}

std::string repeated(std::string_view piece, int times) {
  std::string text;
  for (int k = 0; k < times; ++k) text += piece;
  return text;
}

TEST(Text, RefusesWhatIsTooDeepOrTooLarge) {
  std::string many_symbols;
  std::string product_of_sums = "1";
  for (int k = 0; k < 40; ++k) {
    many_symbols += str("symbol s", k, " min 1\n");
    product_of_sums += str(" * (s", k, " + 1)");
  }
  for (const std::string& argument :
       {repeated("[", 100'000), repeated("(", 100'000), str('(', repeated("-", 100'000)),
        str('(', repeated("min(s0, ", 100'000)), str('(', product_of_sums, ')'),
        str("(s0", repeated(" * s0", 100'000), ')'),
        str("(s0", repeated(" % s1 // s2", 5'000), ')'),
        str('(', repeated("(", 90), "s0", repeated(repeated(" % s1 // s2", 49) + " + 1)", 90),
            ')')}) {
    std::string text = str(many_symbols, "func @main() { my.op(", argument, ") return () }");
    EXPECT_TRUE(error_of([&] { parse_module(text); }).starts_with("line 41: "))
        << argument.substr(0, 40);
  }
}

/// Names, numbers and single characters.
std::vector<std::string> tokens_of(std::string_view text) {
  auto is_word = [](char c) { return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '%'; };
  std::vector<std::string> tokens;
  for (size_t k = 0; k < text.size(); ++k) {
    if (k == 0 || !is_word(text[k]) || !is_word(text[k - 1])) tokens.emplace_back();
    tokens.back() += text[k];
  }
  return tokens;
}

/// Changes a few tokens. Most changes swap like for like, so that many results still parse.
std::string mutated(std::vector<std::string> tokens, const std::vector<std::string>& stock,
                    std::mt19937& random) {
  const char* const numbers[] = {"0", "1",  "-1",         "2",
                                 "7", "65", "2147483648", "9223372036854775807"};
  auto kind = [](const std::string& token) {
    if (std::isalpha(token[0]) == 0) return std::isdigit(token[0]) != 0 ? '0' : token[0];
    return dtype_named(token) ? 't' : token.find('.') != std::string::npos ? 'o' : 'a';
  };
  for (auto changes = 1 + random() % 2; changes > 0;) {
    std::string& token = tokens[random() % tokens.size()];
    const auto& from = token[0] == '%' || random() % 2 == 0 ? tokens : stock;
    std::string other = from[random() % from.size()];
    if (kind(token) == '0' && random() % 2 == 0) other = numbers[random() % std::size(numbers)];
    if (token == other || (kind(token) != kind(other) && random() % 64 != 0)) continue;
    if (random() % 4 == 0 && kind(token) != ' ') {
      std::ranges::replace(tokens, std::string(token), other);
    } else {
      token = other;
    }
    --changes;
  }
  return join(tokens, "");
}

/// HOTPASS_FUZZ_SEEDS makes the run longer.
TEST(Text, MutantsCompileOrGetAnError) {
  std::vector<std::vector<std::string>> corpus{tokens_of(kEveryForm)};
  for (const std::string& text : front_end_graphs()) {
    corpus.push_back(tokens_of(text));
    corpus.push_back(tokens_of(stages_of(text).front()));
  }
  std::vector<std::string> stock;
  for (const auto& tokens : corpus) stock.insert(stock.end(), tokens.begin(), tokens.end());

  const char* asked = std::getenv("HOTPASS_FUZZ_SEEDS");
  int seeds = asked != nullptr ? std::stoi(asked) : 1500;
  int compiled = 0;
  for (int seed = 0; seed < seeds; ++seed) {
    std::mt19937 random(seed);
    std::string text = mutated(corpus[seed % corpus.size()], stock, random);
    if (asked != nullptr) std::fprintf(stderr, "seed %d\r", seed);
    try {
      Compilation compilation(text, test_options());
      compilation.forward();
      ++compiled;
      compilation.backward({});
    } catch (const Error& error) {
      EXPECT_STRNE(error.what(), "");
    } catch (const std::exception& error) {
      ADD_FAILURE() << "seed " << seed << ": " << error.what() << '\n' << text;
    }
  }
  EXPECT_GT(compiled, seeds / 20) << "too few mutants get past the parser";
}

} // namespace
} // namespace hotpass
