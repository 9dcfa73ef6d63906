#include <regex>

#include "graphs.h"
#include "program/compilation.h"

namespace hotpass {
namespace {

/// The calls of a graph in their planned order. `start` and `wait` stand for an all-reduce's.
std::string calls(const std::string& body) {
  std::string text = str("func @main(%x: $X, %y: $X) {", body, '}');
  text = std::regex_replace(text, std::regex(R"(start\((%\w+)\))"),
                            R"(_c10d_functional.all_reduce.default($1, "sum", "0") effect)");
  text = std::regex_replace(text, std::regex(R"(wait\((%\w+)\))"),
                            "_c10d_functional.wait_tensor.default($1) effect aliases");
  std::string listing =
      Compilation(with_types(text, {{'X', "f32[8, 8]{8, 1}"}}), test_options()).forward().listing;
  std::string order;
  std::regex call(R"((?:my|_c10d_functional)\.(\w+)|kernel)");
  for (std::sregex_iterator found(listing.begin(), listing.end(), call), end; found != end; ++found)
    order += str(order.empty() ? "" : " ", (*found)[1].matched ? (*found)[1].str() : "kernel");
  return order;
}

TEST(OverlapCollectives, WorkOnBothSidesMovesBetweenTheStartAndTheWait) {
  EXPECT_EQ(calls(R"(%a: $X = my.earlier.default(%y)
                     %b: $X = my.producer.default(%x)
                     %s: $X = start(%b)
                     %r: $X = wait(%s)
                     %c: $X = my.later.default(%a)
                     %d: $X = my.consumer.default(%r)
                     return (%c, %d))"),
            "producer all_reduce earlier later wait_tensor consumer");
}

TEST(OverlapCollectives, NothingCrossesAnotherEffect) {
  EXPECT_EQ(calls(R"(%a: $X = my.first.default(%y) effect
                     %s: $X = start(%x)
                     %r: $X = wait(%s)
                     %b: $X = my.second.default(%y) effect
                     %c: $X = my.consumer.default(%r)
                     return (%a, %b, %c))"),
            "first all_reduce wait_tensor second consumer");
}

TEST(OverlapCollectives, TwoAreInFlightAtMostAndInTheirOrder) {
  EXPECT_EQ(calls(R"(%s: $X = start(%x)
                     %a: $X = wait(%s)
                     %t: $X = start(%y)
                     %b: $X = wait(%t)
                     %u: $X = start(%x)
                     %c: $X = wait(%u)
                     %d: $X = my.consumer.default(%a, %b, %c)
                     return (%d))"),
            "all_reduce all_reduce wait_tensor all_reduce wait_tensor wait_tensor consumer");
}

TEST(OverlapCollectives, AnInputIsNotOverwrittenBeforeTheWait) {
  EXPECT_EQ(calls(R"(%s: $X = start(%x)
                     %r: $X = wait(%s)
                     %w: $X = aten.copy_.default(%x, %y, false) effect
                     return ())"),
            "all_reduce wait_tensor kernel");
}

} // namespace
} // namespace hotpass
