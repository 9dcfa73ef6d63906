#include "cuda/libraries/algorithm_cache.h"

#include <gtest/gtest.h>

namespace hotpass::cuda {
namespace {

AlgorithmCache::Shape of_rows(int64_t rows, int64_t family = 0) {
  return {{family}, {rows, 64, 256}};
}

TEST(AlgorithmCache, GiveTheNearestOfTheFamilyIfItIsClose) {
  AlgorithmCache nearby;
  nearby.offer(of_rows(1000), {1});
  nearby.offer(of_rows(1200), {2});
  nearby.offer(of_rows(1090, 1), {3});
  EXPECT_EQ(nearby.nearest(of_rows(1090)), Algorithm{1});
  EXPECT_EQ(nearby.nearest(of_rows(1110)), Algorithm{2});
  EXPECT_EQ(nearby.nearest(of_rows(700)), std::nullopt);
  EXPECT_EQ(nearby.nearest(of_rows(1000, 2)), std::nullopt);
  EXPECT_EQ(nearby.nearest({{0}, {1000, 256, 64}}), std::nullopt);
}

TEST(AlgorithmCache, KeepTheLatestOffers) {
  AlgorithmCache nearby;
  nearby.offer(of_rows(10), {1});
  nearby.offer(of_rows(10), {2});
  EXPECT_EQ(nearby.nearest(of_rows(10)), Algorithm{2});
  for (int64_t rows = 1000; rows < 2000; ++rows) nearby.offer(of_rows(rows), {3});
  EXPECT_EQ(nearby.nearest(of_rows(10)), std::nullopt);
}

} // namespace
} // namespace hotpass::cuda
