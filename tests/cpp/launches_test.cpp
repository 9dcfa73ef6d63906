// What keeps launches few and cheap: batches of kernels, and segments of actions.

#include <ranges>

#include "graphs.h"
#include "program/compilation.h"

namespace hotpass {
namespace {

/// Layers with f32 weights that are cast, whose small sums nothing in the graph reads.
Program layers(int depth, int rows, const std::string& skipped = "", int width = 256) {
  std::string parameters = "%0: $X";
  std::string body;
  std::string results;
  for (int k = 0; k < depth; ++k) {
    parameters += str(", %w", k, ": $W");
    body +=
        str("%c", k, ": $C = aten._to_copy.default(%w", k,
            ", dtype(bf16), none, none, none, false, none)", "%h", k, ": $X = aten.mm.default(%", k,
            ", %c", k, ')', "%", k + 1, ": $X = aten.tanh.default(%h", k, ')', "%s", k,
            ": $S = aten.sum.dim_IntList(%", k + 1, ", [0], false, none)");
    results += str(", %s", k);
  }
  Options options = test_options();
  skip(options, "hopper-gemm");
  if (!skipped.empty()) skip(options, skipped);
  std::string text =
      str("func @main(", parameters, ") {", body, "return (%", depth, results, ") }");
  auto matrix = [&](const char* dtype, int height) {
    return str(dtype, '[', height, ", ", width, "]{", width, ", 1}");
  };
  return Compilation(with_types(text,
                                {{'X', matrix("bf16", rows)},
                                 {'W', matrix("f32", width)},
                                 {'C', matrix("bf16", width)},
                                 {'S', str("bf16[", width, "]{1}")}},
                                "cuda:0"),
                     options)
      .forward();
}

TEST(Batches, LayersShareTheirCastsAndTheirLastSums) {
  // A matmul and an activation for each layer, and few launches for the rest.
  EXPECT_LE(layers(10, 4096).actions.size(), 23U);
  EXPECT_EQ(layers(10, 4096, "batch-layers").actions.size(), 40U);
}

TEST(Batches, HoldABoundedAmountAtAnyDepth) {
  Program program = layers(200, 2, "", 704); // A cast makes a little under 1 MiB.
  size_t most_casts = 0;
  for (const Action& action : program.actions)
    most_casts =
        std::max<size_t>(most_casts, std::ranges::count_if(action.allocations, [&](auto& a) {
                           return program.memory.lifetimes[a.view.buffer].bytes == 2 * 704 * 704;
                         }));
  EXPECT_GT(most_casts, 32U);
  EXPECT_LT(most_casts, 70U);
}

TEST(Batches, MomentumUpdatesAnyNumberOfParametersInOneLaunch) {
  static constexpr int kCount = 48;
  auto each = [](auto text) { return join(std::views::iota(0, kCount), ", ", text); };
  auto list = [&](char name) { return each([&](int k) { return str('%', name, k); }); };
  auto typed = [&](char name) { return each([&](int k) { return str('%', name, k, ": $X"); }); };
  std::string text = str(
      "func @main(", typed('p'), ", ", typed('g'), ", ", typed('m'), ", %norm: $S, %rate: float) {",
      "%sum: $S = aten.linalg_vector_norm.default(%norm, 2.0, none, false, none)",
      "%clip: $S = aten.reciprocal.default(%sum)", typed('c'), " = aten._foreach_mul.Tensor([",
      list('g'), "], %clip)", typed('M'), " = aten._foreach_lerp.Scalar([", list('m'), "], [",
      list('c'), "], 0.1)", typed('P'), " = aten._foreach_add.List([", list('p'), "], [", list('M'),
      "], %rate)");
  for (int k = 0; k < kCount; ++k) {
    for (std::string_view pair : {"pP", "mM", "gc"}) {
      text += str("%new", pair, k, ": $X = aten.copy_.default(%", pair[0], k, ", %", pair[1], k,
                  ", false)");
    }
  }
  text = with_types(text + "return () }", {{'X', "bf16[4096]{1}"}, {'S', "f32[]{}"}}, "cuda:0");
  Program program = Compilation(text, test_options()).forward();
  auto is_update = [&](const Action& action) {
    return std::ranges::any_of(action.uses, [&](const BufferUse& use) {
      return use.is_written && program.memory.lifetimes[use.buffer].bytes == 2 * 4096;
    });
  };
  EXPECT_EQ(std::ranges::count_if(program.actions, is_update), 1);
}

} // namespace
} // namespace hotpass
