#include "graphs.h"
#include "program/compilation.h"

namespace hotpass {
namespace {

int launches(const Program& program) {
  return static_cast<int>(std::ranges::count_if(program.actions, [](const auto& action) {
    return std::holds_alternative<Launch>(action.work);
  }));
}

size_t allocations(const Program& program) {
  size_t total = 0;
  for (const Action& action : program.actions) total += action.allocations.size();
  return total;
}

class Fusion : public testing::TestWithParam<const char*> {
protected:
  /// Compiles a function of %a and %b, which are of type $X.
  static Program forward(std::string_view body) {
    std::string text =
        with_types(str("func @main(%a: $X, %b: $X) {", body, '}'),
                   {{'X', "f32[64, 64]{64, 1}"}, {'T', "f32[64, 64]{1, 64}"}}, GetParam());
    return Compilation(text, test_options()).forward();
  }
};

TEST_P(Fusion, LayerNormReadsItsInputOnceEachWay) {
  Compilation compilation(layer_norm_graph(GetParam()), test_options());
  EXPECT_EQ(launches(compilation.forward()), 1);
  // The second kernel adds up each block's share of the two weight gradients.
  EXPECT_EQ(launches(compilation.backward({})), 2);
}

TEST_P(Fusion, SoftmaxIsOneKernelEachWay) {
  Compilation compilation(softmax_graph(GetParam()), test_options());
  for (const Program& program : {compilation.forward(), compilation.backward({})}) {
    EXPECT_EQ(launches(program), 1) << program.listing;
    EXPECT_EQ(allocations(program), 1U) << program.listing;
  }
}

TEST_P(Fusion, CrossEntropyWritesOnlyTheGradientInFull) {
  Compilation compilation(cross_entropy_graph(GetParam()), test_options());
  auto full_tensors = [](const Program& program) {
    int total = 0;
    for (const Action& action : program.actions) {
      for (const BufferUse& use : action.uses) {
        bool is_full = program.memory.lifetimes[use.buffer].bytes.hint() > 4096 * 32000;
        total += use.is_written && is_full && std::holds_alternative<Launch>(action.work) ? 1 : 0;
      }
    }
    return total;
  };
  Program forward = compilation.forward();
  EXPECT_EQ(full_tensors(forward), 0) << forward.listing;
  EXPECT_LE(launches(forward), 2) << forward.listing;
  Program backward = compilation.backward({});
  EXPECT_EQ(full_tensors(backward), 1) << backward.listing;
  EXPECT_EQ(launches(backward), 1) << backward.listing;
}

TEST_P(Fusion, AnUpdateOfParametersNeedsNoMemory) {
  Program program = forward(R"(%m: $X = aten.mul.Tensor(%b, 0.9)
      %w: $X = aten.sub.Tensor(%a, %m, 1)
      %1: $X = aten.copy_.default(%a, %w, false) effect
      %2: $X = aten.copy_.default(%b, %m, false) effect return ())");
  EXPECT_EQ(launches(program), 1) << program.listing;
  EXPECT_EQ(allocations(program), 0U) << program.listing;
}

TEST_P(Fusion, NorDoesAnUpdateOfHundreds) {
  std::string parameters = "%g: $X";
  std::string steps;
  std::string writes;
  for (int k = 0; k < 200; ++k) {
    parameters += str(", %p", k, ": $X");
    steps += str("%new", k, ": $X = aten.mul.Tensor(%p", k, ", 0.5)");
    writes += str("%same", k, ": $X = aten.copy_.default(%p", k, ", %new", k, ", false) effect ");
  }
  std::string text = with_types(str("func @main(", parameters, ") {", steps, writes, "return () }"),
                                {{'X', "f32[64]{1}"}}, GetParam());
  EXPECT_EQ(allocations(Compilation(text, test_options()).forward()), 0U);
}

TEST_P(Fusion, AnUpdateThatReadsOtherPlacesWaitsInABuffer) {
  Program program = forward(R"(%t: $T = aten.t.default(%a) %s: $X = aten.add.Tensor(%a, %t, 1)
      %1: $X = aten.copy_.default(%a, %s, false) effect return ())");
  EXPECT_EQ(launches(program), 2) << program.listing;
  EXPECT_EQ(allocations(program), 1U) << program.listing;
}

TEST_P(Fusion, AScatterIntoAParameterWorksInPlace) {
  Program program = Compilation(table_update_graph(GetParam()), test_options()).forward();
  EXPECT_EQ(launches(program), 1) << program.listing;
  EXPECT_EQ(allocations(program), 0U) << program.listing;
  EXPECT_NE(program.listing.find("aten.index_add.default at model.py:7"), std::string::npos);
}

TEST_P(Fusion, AMutatingCallGetsACopyOnlyIfTheOldValueIsNeeded) {
  std::string call = R"(%new: $X = my.scale_.default(%a) inplace [0]
      %1: $X = aten.copy_.default(%a, %new, false) effect )";
  EXPECT_EQ(launches(forward(call + "return ()")), 0);
  EXPECT_EQ(allocations(forward(call + "%s: $X = aten.mm.default(%a, %new) return (%s)")), 2U);
}

TEST_P(Fusion, AMatmulReadsATransposeAndWritesItsOutputDirectly) {
  Program program =
      forward("%t: $T = aten.t.default(%b) %y: $X = aten.mm.default(%a, %t) return (%y)");
  EXPECT_EQ(launches(program), 0) << program.listing;
  EXPECT_EQ(allocations(program), 1U);
}

TEST_P(Fusion, RepeatedLayersShareOneKernel) {
  std::string body = "%0: $X = aten.alias.default(%a)";
  for (int k = 0; k < 6; ++k) {
    body += str("%h", k, ": $X = aten.mm.default(%", k, ", %b) %", k + 1,
                ": $X = aten.tanh.default(%h", k, ')');
  }
  Program program = forward(body + "return (%6)");
  EXPECT_EQ(launches(program), 6);
  EXPECT_EQ(program.routines.size(), 1U);
}

INSTANTIATE_TEST_SUITE_P(Targets, Fusion, testing::Values("cpu", "cuda:0"),
                         [](const auto& test) { return test.index == 0 ? "Cpu" : "Cuda"; });

} // namespace
} // namespace hotpass
