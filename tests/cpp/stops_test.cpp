#include "program/stops.h"

#include "graphs.h"
#include "program/compilation.h"

namespace hotpass {
namespace {

/// Such as "0: need 1; 2: done 1".
std::string stops_of(const Program& program, const std::vector<int>& inputs,
                     const std::vector<int>& results) {
  return join(place_stops(program, inputs, results), "; ", [](const Stop& stop) {
    auto list = [](std::string_view name, const std::vector<int>& groups) {
      return groups.empty() ? "" : str(' ', name, ' ', join(groups));
    };
    return str(stop.action, ':', list("done", stop.done), list("ready", stop.ready),
               list("need", stop.needed));
  });
}

Program program_of(std::string_view body) {
  std::string text = with_types(str("func @main(%x: $X, %a: $X, %b: $X) {", body, '}'),
                                {{'X', "f32[64, 64]{64, 1}"}});
  return Compilation(text, test_options()).forward();
}

TEST(Stops, SurroundTheUsesOfEachGroup) {
  Program program = program_of(R"(
    %y: $X = aten.mm.default(%x, %a)
    %z: $X = aten.mm.default(%y, %b)
    return (%y, %z, none))");
  EXPECT_EQ(stops_of(program, {-1, 0, 1}, {}), "0: need 0; 1: done 0 need 1; 2: done 1");
  EXPECT_EQ(stops_of(program, {-1, 0, 0}, {}), "0: need 0; 2: done 0");
  // The first result is read by the second matmul, so it cannot be given away before that.
  EXPECT_EQ(stops_of(program, {}, {0, 1, 2}), "0: ready 2; 2: ready 0, 1");
}

TEST(Stops, FollowViewsThatACallReturns) {
  Program program = program_of(R"(
    %view: $X = other.view.default(%a) aliases
    %y: $X = aten.mm.default(%x, %x)
    %z: $X = aten.mm.default(%y, %view)
    return (%z))");
  EXPECT_EQ(stops_of(program, {-1, 0, 1}, {}), "0: need 0; 3: done 0");
}

} // namespace
} // namespace hotpass
