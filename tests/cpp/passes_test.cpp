#include "passes/passes.h"

#include "graphs.h"
#include "ir/attention.h"
#include "partition/partition.h"
#include "program/pipeline.h"
#include "templates/attention/score_function.h"

namespace hotpass {
namespace {

Graph optimized(const std::string& text) { return optimize(parse_module(text), test_options()); }

/// What is left of `statements`, which compute %y of type `result` from %x and %w.
Graph simplified(std::string_view statements, std::string_view result = "f32[4, 6]{6, 1}") {
  std::string text = str("func @main(%x: $P, %w: $P) {", statements, "%o: ", result,
                         "@cpu = output(%y) return (%o) }");
  return prune(prune(parse_module(with_types(text, {{'P', "f32[4, 6]{6, 1}"},
                                                    {'X', "f32[4, 6]"},
                                                    {'H', "bf16[4, 6]"},
                                                    {'F', "f16[4, 6]"},
                                                    {'I', "i64[4, 6]"},
                                                    {'B', "bool[4, 6]"}}))
                         .function("main")));
}

const Node& answer(const Graph& graph) {
  return *nodes_of(graph, Op::output).at(0)->operands[0]->node;
}

TEST(Builder, MergesEqualNodesAndDropsDeadOnes) {
  Graph graph =
      simplified("%a: $X = sin(%x) %b: $X = sin(%x) %c: $X = cos(%w) %y: $X = mul(%a, %b)");
  EXPECT_EQ(count(graph, Math::sin), 1);
  EXPECT_EQ(count(graph, Math::cos), 0);
}

TEST(Builder, KeepsEqualDrawsAndEffects) {
  Graph graph = simplified(R"(%a: $P = my.noise(%x) random %b: $P = my.noise(%x) random
      my.log(%x) effect my.log(%x) effect %y: $X = sub(%a, %b))");
  EXPECT_EQ(count(graph, Op::call), 4);
}

TEST(Builder, FoldsConstantsInTheirOwnPrecision) {
  Graph graph = simplified(
      "%a: $X = constant(16777216.0) %b: $X = constant(1.0) %s: $X = add(%a, %b) %y: $X = sub(%s, %a)");
  EXPECT_EQ(constant_of(&answer(graph).results[0]), Scalar(0.0));
}

TEST(Builder, DropsOnlyTrueIdentities) {
  EXPECT_EQ(count(simplified("%k: $X = constant(1.0) %y: $X = mul(%k, %x)"), Op::pointwise), 0);
  // -0.0 + 0.0 is 0.0, and infinity times 0.0 is NaN.
  EXPECT_EQ(count(simplified("%k: $X = constant(0.0) %y: $X = add(%x, %k)"), Math::add), 1);
  EXPECT_EQ(count(simplified("%k: $X = constant(0.0) %y: $X = mul(%x, %k)"), Math::mul), 1);
}

TEST(Builder, KeepsEveryRounding) {
  auto conversions = [](std::string_view text, std::string_view result) {
    return count(simplified(str("%h: $H = convert(%x) %f: $X = convert(%h)", text), result),
                 Math::convert);
  };
  EXPECT_EQ(conversions("%y: $X = neg(%f)", "f32[4, 6]{6, 1}"), 2);
  EXPECT_EQ(conversions("%y: $H = convert(%f)", "bf16[4, 6]{6, 1}"), 1);
  EXPECT_EQ(conversions("%y: $F = convert(%f)", "f16[4, 6]{6, 1}"), 3);
}

TEST(Builder, ViewsThatUndoEachOtherVanish) {
  Graph graph = simplified(R"(%flat: f32[24]@cpu = view(%x, [(i0 % 4), (i0 // 4)], 1)
      %t: f32[6, 4]@cpu = view(%flat, [(4 * i0 + i1)], 1) %y: $X = view(%t, [(i1), (i0)], 1))");
  EXPECT_EQ(answer(graph).op, Op::parameter);
}

TEST(Builder, ArithmeticOnPositionsIsAnExpression) {
  Graph graph = simplified("%i: $I = index((i0)) %j: $I = index((i1)) %y: $B = le(%j, %i)",
                           "bool[4, 6]{6, 1}");
  EXPECT_EQ(to_string(formula_of(&answer(graph).results[0]).value_or(0)), "nonneg(i0 - i1)");
}

TEST(Builder, AGatherIsAViewOnlyIfItStaysInRange) {
  auto gathered = [](std::string_view index) {
    return answer(simplified(str("%i: $I = index((", index,
                                 ")) %y: $X = gather(%x, %i, [(i0), (i2)], [6])")))
        .op;
  };
  EXPECT_EQ(gathered("5 - i1"), Op::view);
  EXPECT_EQ(gathered("6 - i1"), Op::gather);
}

TEST(Inline, EachCallGetsItsOwnCopyInTheCallersSizes) {
  Graph graph = inline_calls(parse_module(calls_graph()));
  std::string text = to_string(graph);
  EXPECT_EQ(count(graph, Op::call), 12);
  EXPECT_EQ(count(graph, Op::absent), 1);
  EXPECT_TRUE(text.starts_with("symbol t min 2 hint 16\n\n")) << text;
  EXPECT_EQ(nodes_of(graph, Op::call)[0]->origin->line, "block.py:3");
}

TEST(Inline, EqualResultsKeepTheirOwnMemory) {
  Graph graph = optimized(with_types(R"(func @main(%x: $X) {
      %a: $X = aten.sin.default(%x) %b: $X = aten.sin.default(%x) return (%a, %b) })",
                                     {{'X', "f32[4]{1}"}}));
  EXPECT_EQ(count(graph, Math::sin), 1);
  EXPECT_NE(storage_of(graph.finish().operands[0]), storage_of(graph.finish().operands[1]));
}

TEST(Inline, RefusesABadCall) {
  auto error = [](std::string_view call) {
    return error_of([&] {
      inline_calls(
          parse_module(str("func @f() { return () } func @main() {", call, "return () }")));
    });
  };
  EXPECT_EQ(error("%t: object = call_forward(\"g\")"), "there is no function @g");
  EXPECT_EQ(error("%t: object = call_forward(\"f\", 1)"), "@f takes 0 arguments but gets 1");
  EXPECT_EQ(error("%t: object = call_forward(\"f\") call_backward(\"f\", %t)"),
            "@f has no backward");
}

TEST(Absent, WorkOnMissingGradientsIsDropped) {
  Graph graph = optimized(calls_graph());
  EXPECT_EQ(count(graph, Math::exp), 1);
  EXPECT_EQ(count(graph, Math::mul), 3);
  EXPECT_EQ(count(graph, Math::add), 1);

  Graph without_first = prune(drop_absent(graph, {true, false}));
  EXPECT_EQ(count(without_first, Math::mul), 1);
  EXPECT_EQ(count(without_first, Math::add), 0);
  EXPECT_EQ(without_first.parameters().size(), 2U);
  EXPECT_FALSE(without_first.gradients()[0].is_none());

  EXPECT_TRUE(drop_absent(graph, {true, true}).gradients()[0].is_none());
}

/// The structure of the mask %mask, in words. %keys and %starts are [batch, position] bools.
std::string mask_structure(std::string_view statements) {
  std::string text = str("symbol n min 2 hint 512\nfunc @main(%keys: $K, %starts: $K) {",
                         statements, "return () }");
  Module module = parse_module(with_types(text, {{'K', "bool[2, n]{n, 1}"},
                                                 {'P', "i64[2, n]"},
                                                 {'B', "bool[2, 1, n, n]"},
                                                 {'I', "i64[2, 1, n, n]"},
                                                 {'F', "f32[2, 1, n, n]"}}));
  Graph& graph = module.functions[0];
  Value* mask = graph.nodes().end()[-2]->result();
  Builder builder(graph);
  Expr n = mask->type.sizes[3];
  const Tensor heads(builder, builder.constant(1.0, DType::f32, {2, 8, n, 64}, {}));
  const ScoreFunction function({heads, heads, heads, Tensor(builder, mask)});
  const MaskStructure& found = function.mask;
  return str(found.lookahead ? str("ahead ", *found.lookahead, ' ') : "",
             found.lookback ? str("back ", *found.lookback, ' ') : "", found.keys ? "keys " : "",
             found.documents ? "documents " : "", found.rest ? "rest " : "",
             function.scale ? "" : "modified ", function.is_needed ? "skips " : "");
}

TEST(Masks, CausalAndWindowed) {
  auto of = [](std::string_view e) { return mask_structure(str("%mask: $B = index((", e, "))")); };
  EXPECT_EQ(of("nonneg(i2 - i3)"), "ahead 0 ");
  EXPECT_EQ(of("1 - nonneg(i3 - i2 - 1)"), "ahead 0 ");
  EXPECT_EQ(of("nonneg(i2 - i3) * nonneg(i3 - i2 + 127)"), "ahead 0 back 127 ");
  EXPECT_EQ(of("nonneg(i2 - i3 - 1)"), "ahead -1 ");
  EXPECT_EQ(of("nonneg(i2 - i3 + 1)"), "ahead 1 ");
  EXPECT_EQ(of("nonneg(i3 - i2 - 1)"), "back -1 ");
  EXPECT_EQ(of("nonneg(i2 - i3) * nonneg(2*i3 - i2)"), "ahead 0 rest ");
}

TEST(Masks, KeyPadding) {
  auto of = [](std::string_view position) {
    return mask_structure(
        str("%pad: $B = view(%keys, [(i0), (", position, ")], 1)",
            "%past: $B = index((nonneg(i2 - i3))) %mask: $B = bit_and(%pad, %past)"));
  };
  EXPECT_EQ(of("i3"), "ahead 0 keys ");
  EXPECT_EQ(of("i2"), "ahead 0 rest ");
}

TEST(Masks, FiniteScoreIsANumberUnlessItCannotBeReached) {
  auto of = [](std::string_view low) {
    return mask_structure(str("%past: $B = index((nonneg(i2 - i3))) %zero: $F = constant(0.0)",
                              "%low: $F = constant(", low,
                              ") %mask: $F = where(%past, %zero, %low)"));
  };
  EXPECT_EQ(of("-inf"), "ahead 0 ");
  EXPECT_EQ(of("-3e38"), "ahead 0 ");
  EXPECT_EQ(of("-10000.0"), "modified ");
}

TEST(Masks, PackedDocumentsNeedIdsThatNeverFall) {
  auto of = [](std::string_view ids) {
    return mask_structure(str("%ones: $P = convert(%starts) %ids: $P = ", ids, R"(
        %query: $I = view(%ids, [(i0), (i2)], 1) %key: $I = view(%ids, [(i0), (i3)], 1)
        %mask: $B = eq(%query, %key))"));
  };
  EXPECT_EQ(of("scan.add(%ones, [1])"), "documents ");
  EXPECT_EQ(of("neg(%ones)"), "rest ");
}

/// How many heads of keys the Hopper kernel gets, when `statements` make eight, %k, from two.
int64_t key_heads(std::string_view statements) {
  std::string text = str("func @main(%q: $Q, %kv: $K) {", statements, R"(
      %out: $Q, %lse: $L = hotpass.attention.default(%q, %k, %k, none, 0.0, true, 0.125)
      return (%out) })");
  Graph graph = optimized(with_types(text,
                                     {{'Q', "bf16[2, 8, 16, 64]{8192, 1024, 64, 1}"},
                                      {'K', "bf16[2, 2, 16, 64]{2048, 1024, 64, 1}"},
                                      {'U', "bf16[2, 2, 1, 16, 64]{2048, 1024, 1024, 64, 1}"},
                                      {'R', "bf16[2, 2, 4, 16, 64]{8192, 4096, 1024, 64, 1}"},
                                      {'L', "f32[2, 8, 16]{128, 16, 1}"}},
                                     "cuda:0"));
  return nodes_of(graph, Op::attention).at(0)->value(AttentionArgument::k)->type.sizes[1].hint();
}

TEST(Attention, OnlyHeadsThatRepeatSideBySideAreShared) {
  EXPECT_EQ(key_heads(R"(%u: $U = aten.unsqueeze.default(%kv, 2)
      %r: $R = aten.repeat.default(%u, [1, 1, 4, 1, 1])
      %k: $Q = aten.view.default(%r, [2, 8, 16, 64]))"),
            2);
  EXPECT_EQ(key_heads("%k: $Q = aten.repeat.default(%kv, [1, 4, 1, 1])"), 8);
}

Partition halves_of(const std::string& text) { return partition(optimized(text), test_options()); }

/// What forward saves besides its parameters, as dtypes and sizes.
std::string saved(const std::string& text) {
  Partition halves = halves_of(text);
  const auto& results = halves.forward.outputs();
  std::vector<std::string> types;
  for (const Argument& item : std::span(results)
                                  .last(halves.saved_tensors + halves.saved_sizes)
                                  .first(halves.saved_tensors)) {
    Value* value = halves.forward.finish().value(item);
    if (storage_of(value)->node->op != Op::parameter)
      types.push_back(str(value->type.dtype, '[', join(value->type.sizes), ']'));
  }
  std::ranges::sort(types);
  return join(types, " ");
}

TEST(Partition, LayerNormSavesTwoNumbersARow) {
  EXPECT_EQ(saved(layer_norm_graph("cuda:0")), "f32[rows, 1] f32[rows, 1]");
}

TEST(Partition, CrossEntropySavesNoSecondCopyOfTheLogits) {
  std::string types = saved(cross_entropy_graph("cuda:0"));
  EXPECT_TRUE(types.starts_with("bf16[rows, 32000] ")) << types;
  EXPECT_EQ(types.find("32000"), types.rfind("32000")) << types;
}

TEST(Partition, GeluIsRecomputedButNoMatmulIs) {
  Partition halves = halves_of(mlp_graph("cuda:0"));
  EXPECT_EQ(count(halves.backward, Op::matmul), 3);
  EXPECT_EQ(count(halves.backward, Math::erf), 1);
}

TEST(Partition, CheckpointingRecomputesTheMatmulToo) {
  std::string text = mlp_graph("cuda:0", "recompute");
  EXPECT_EQ(saved(text), "");
  EXPECT_EQ(count(halves_of(text).backward, Op::matmul), 4);
}

TEST(Partition, DropoutSavesItsSeedAndNoMask) {
  EXPECT_EQ(
      saved(with_types(R"(func @main(%x: $X) tangents(%g: $X) {
      %y: $X, %mask: $M = aten.native_dropout.default(%x, 0.1, true) random
      %d: $X = aten.native_dropout_backward.default(%g, %mask, 1.111) backward
      return (%y) gradients (%d) })",
                       {{'X', "f32[64, 64]{64, 1}"}, {'M', "bool[64, 64]{64, 1}"}}, "cuda:0")),
      "i64[]");
}

TEST(Decompose, AWriteThatItCannotMakeIsRefused) {
  for (std::string_view target : {"object", "f32[4]{1}@cuda:0"}) {
    std::string text = str("func @main(%state: ", target, ", %x: f32[4]{1}@cpu) { %same: ", target,
                           " = aten.copy_.default(%state, %x, false) return () }");
    EXPECT_NE(error_of([&] { optimized(text); }).find("copy_ must write"), std::string::npos);
  }
}

TEST(Partition, AParameterThatForwardOverwritesIsSavedAsACopy) {
  EXPECT_EQ(saved(with_types(R"(func @main(%x: $X, %state: $X) tangents(%g: $X) {
      %y: $X = aten.mul.Tensor(%x, %state)
      %d: $X = aten.mul.Tensor(%g, %state) backward
      %same: $X = aten.copy_.default(%state, %y, false) effect
      return (%y) gradients (%d, none) })",
                             {{'X', "f32[64]{1}"}})),
            "f32[64]");
}

} // namespace
} // namespace hotpass
