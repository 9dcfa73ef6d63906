#include "program/reservations.h"

#include "graphs.h"
#include "program/compilation.h"

namespace hotpass {
namespace {

using Mebibytes = std::vector<int64_t>;

/// What is reserved for a hidden layer and a head. Each takes 1 MiB for every 64 of its width.
Mebibytes reserved(int hidden, int head, std::string_view results,
                   std::string_view device = "cuda:0") {
  auto matrix = [](auto rows, int columns) {
    return str("bf16[", rows, ", ", columns, "]{", columns, ", 1}");
  };
  std::string text = with_types(str(R"(symbol tokens min 2 hint 8192
    symbol counted hint 1
    func @main(%x: $X, %up: $U, %down: $D, %head: $H, %count: i64[]{}@cpu) {
      %number: int(counted) = aten._local_scalar_dense.default(%count)
      %first: $X = aten.tanh.default(%x)
      %wide: $W = aten.mm.default(%first, %up)
      %narrow: $X = aten.mm.default(%wide, %down)
      %logits: $L = aten.mm.default(%narrow, %head)
      return (%number, %first, %narrow, )",
                                    results, ") }"),
                                {{'X', matrix("tokens", 64)},
                                 {'U', matrix(64, hidden)},
                                 {'W', matrix("tokens", hidden)},
                                 {'D', matrix(hidden, 64)},
                                 {'H', matrix(64, head)},
                                 {'L', matrix("tokens", head)}},
                                device);
  Program program = Compilation(text, test_options()).forward();
  // As a run knows them at its start, before the call has given its number.
  std::vector<int64_t> known = program.sizes.start_run();
  known[program.inputs.values[0].bindings[0].slot] = 8192;
  program.sizes.evaluate_epoch(program.inputs.epoch.value_or(0), known);
  Mebibytes sizes;
  for (const Allocation& allocation : program.reservations)
    sizes.push_back(known[allocation.bytes] >> 20);
  return sizes;
}

TEST(Reservations, AreForHugeResultsOnAGpu) {
  EXPECT_EQ(reserved(16384, 32768, "%wide, %logits"), (Mebibytes{512, 256}));
  EXPECT_EQ(reserved(8192, 262144, "%wide, %logits"), Mebibytes{4096});
  EXPECT_EQ(reserved(1024, 2048, "%wide, %logits"), Mebibytes{});
  EXPECT_EQ(reserved(16384, 32768, "%wide, %logits", "cpu"), Mebibytes{});
}

TEST(Reservations, NeverAddToThePeak) { EXPECT_EQ(reserved(16384, 32768, "%logits"), Mebibytes{}); }

} // namespace
} // namespace hotpass
