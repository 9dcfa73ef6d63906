#include "support/min_cut.h"

#include <gtest/gtest.h>

#include <random>

#include "support/error.h"

namespace hotpass {
namespace {

TEST(MinCut, IsTheLeastOfAllCutsAndTheNearestToTheSource) {
  constexpr int kVertices = 9;
  std::mt19937 random(1);
  auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int round = 0; round < 200; ++round) {
    MinCut network(kVertices);
    std::vector<std::array<int, 3>> edges(25);
    for (auto& edge : edges) {
      edge = {below(kVertices), below(kVertices), below(6)};
      network.add_edge(edge[0], edge[1], edge[2]);
    }
    auto cost = [&](unsigned side) {
      int sum = 0;
      for (auto [from, to, capacity] : edges)
        sum += (side >> from & 1) > (side >> to & 1) ? capacity : 0;
      return sum;
    };
    std::vector<bool> with_source = network.solve();
    unsigned found = 0;
    for (int vertex = 0; vertex < kVertices; ++vertex)
      found |= with_source[vertex] ? 1U << vertex : 0;
    ASSERT_EQ(found % 4, 1U);
    for (unsigned other = 1; other < 1U << kVertices; other += 4) {
      ASSERT_LE(cost(found), cost(other));
      ASSERT_TRUE(cost(found) < cost(other) || (found & other) == found);
    }
  }
}

TEST(MinCut, TakesAPathOfAnyLength) {
  constexpr int kVertices = 200'000;
  MinCut network(kVertices);
  network.add_edge(MinCut::kSource, 2, MinCut::kInfinite);
  for (int k = 2; k + 1 < kVertices; ++k) network.add_edge(k, k + 1, k == 1234 ? 1 : 5);
  network.add_edge(kVertices - 1, MinCut::kSink, MinCut::kInfinite);
  std::vector<bool> with_source = network.solve();
  EXPECT_TRUE(with_source[1234]);
  EXPECT_FALSE(with_source[1235]);
}

TEST(MinCut, SaysWhenNoCutIsFinite) {
  MinCut network(2);
  network.add_edge(MinCut::kSource, MinCut::kSink, MinCut::kInfinite);
  EXPECT_THROW(network.solve(), InternalError);
}

} // namespace
} // namespace hotpass
