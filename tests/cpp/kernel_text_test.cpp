#include <random>

#include "fusion/plan.h"
#include "graphs.h"
#include "kernel/text.h"
#include "partition/partition.h"
#include "passes/passes.h"
#include "program/pipeline.h"

namespace hotpass {
namespace {

constexpr std::string_view kEveryInstruction = R"(symbol n min 2 hint 16
kernel [n, 64]
  v0: i64 = index i0
  v1: i64 = load #0 v0
  v2: i64 = constant 0
  v3: bool = math.le v2 v1
  v4: i64 = require v3 v1 else "a \"bad\" index; at line 3" bounds
  v5: i64 = index i1 + 64*i8 for i8 < 1000
  v6: bool = index nonneg(-i1 + 59)
  v7: bf16 = load #1 v5 v6
  v8: f32 = math.convert v7
  v9: f32 = reduce_row.max v8
  v10: f32 = sum_exp.add v8 v9
  v11: f32 = store #2 v0 v10 per row
  v12: i64 = argument 3
  v13: f32 = random v12 v0 v2
  v14: f32 = reduce_column.add v13
  v15: i64 = index i1
  v16: f32 = store #3 v15 v14 per column
  v17: f32 = tuple v8
  v18: i64 = scan_row v17
  with the combiner kernel [1, 1]
  v0: f32 = input #0
  v1: f32 = input #1
  v2: f32 = math.add v0 v1
  v3: i64 = constant 0
  v4: f32 = store #0 v3 v2
  end
  v19: f32 = member #0 v18
  v20: f32 = constant -inf
  v21: f32 = math.max v19 v20
  v22: f32 = store.add #4 v5 v21 scattered
)";

void expect_equal(const Kernel& a, const Kernel& b) {
  auto fields = [](const Instruction& i) {
    return std::tuple(i.code, i.dtype, i.math, i.operands, i.buffer, i.expr, str(i.number), i.level,
                      i.scattered, i.failure, i.combiner ? str(*i.combiner) : "");
  };
  EXPECT_TRUE(a.rows == b.rows && a.columns == b.columns &&
              std::ranges::equal(a.code, b.code, {}, fields, fields))
      << str(a, b);
}

TEST(KernelText, PrintsWhatItRead) {
  EXPECT_EQ(to_standalone_string(parse_kernel(kEveryInstruction)), kEveryInstruction);
}

TEST(KernelText, GeneratedKernelsReadBack) {
  int count = 0;
  for (std::string_view device : {"cpu", "cuda:0"}) {
    for (const std::string& text : {layer_norm_graph(device), softmax_graph(device),
                                    cross_entropy_graph(device), mlp_graph(device)}) {
      Partition halves =
          partition(optimize(parse_module(text), test_options(), {}), test_options());
      for (const Graph* half : {&halves.forward, &halves.backward}) {
        const Graph graph = prune(*half);
        for (const Statement& statement : make_plan(graph, test_options()).statements) {
          expect_equal(parse_kernel(to_standalone_string(statement.kernel)), statement.kernel);
          count += statement.kernel.code.empty() ? 0 : 1;
        }
      }
    }
  }
  EXPECT_GE(count, 16);
}

TEST(KernelText, RefusesIllegalKernels) {
  const std::array<std::string_view, 3> cases[] = {
      {"math.le v2 v1", "math.le v2 v3", "v3: a math instruction reads only earlier"},
      {"math.le v2 v1", "math.le v2", "v3: a math instruction has another number of operands"},
      {"math.max v19 v20", "math.max v19 v7", "has operands of one dtype"},
      {"math.max v19 v20", "math.max v16 v20", "does not read a store"},
      {"math.max v19 v20", "math.max v18 v20", "reads a scan through its members"},
      {"load #0 v0", "load v0", "has a number"},
      {"load #1 v5 v6", "load #1 v1 v6", "takes an index or a constant"},
      {"load #1 v5 v6", "load #1 v5 v1", "takes a bool for its guard"},
      {"v0 v10 per row", "v0 v8 per row", "v11: a store instruction per row does not vary"},
      {"v15 v14 per column", "v15 v13 per column", "per column does not vary"},
      {"v0 v10 per row", "v0 v10 v6", "has a guard only in a hook"},
      {"sum_exp.add v8 v9", "sum_exp.add v8 v8", "takes the row's maximum"},
      {"reduce_row.max", "reduce_row.sub", "is by add, mul, min or max"},
      {"constant -inf", "constant 1", "has a number of its dtype"},
      {"member #0", "member #1", "names a member"},
      {"input #1", "input #2", "computes one tuple from two"},
      {"argument 3", "lane", "comes only from lowering"},
      {" for i8 < 1000", "", "i8 has no extent"},
      {"v13: f32 = random", "v14: f32 = random", "line 16: expected v13"},
      {"math.convert", "math.transmute", "line 11: there is no instruction 'math.transmute'"},
  };
  for (auto [right, wrong, message] : cases) {
    std::string text(kEveryInstruction);
    text.replace(text.find(right), right.size(), wrong);
    std::string error = error_of([&] { parse_kernel(text); });
    EXPECT_NE(error.find(message), std::string::npos) << wrong << ": " << error;
  }
}

TEST(KernelText, MutantsReadBackOrGetAnError) {
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text(kEveryInstruction);
    const size_t at = random() % text.size();
    text[at] = text[random() % text.size()];
    std::optional<Kernel> kernel;
    if (error_of([&] { kernel = parse_kernel(text); }) != "no error" || !kernel) continue;
    ++accepted;
    EXPECT_EQ(str(parse_kernel(to_standalone_string(*kernel))), str(*kernel));
  }
  EXPECT_GT(accepted, 100);
}

} // namespace
} // namespace hotpass
