#include "cpu/gemm.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <thread>

#include "support/text.h"

namespace hotpass::cpu {
namespace {

void thread_each(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = 0; i < count; ++i) threads.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
}

/// A matrix that ends where its allocation does, so that AddressSanitizer sees any overrun.
/// The gaps between its rows hold `gap_value`.
struct Owned {
  std::vector<float> values;
  int64_t row_stride, column_stride;

  Owned(int64_t rows, int64_t columns, bool transposed, float gap_value)
      : row_stride(transposed ? 1 : columns + 3), column_stride(transposed ? rows + 3 : 1) {
    if (rows == 0 || columns == 0) return;
    values.assign((rows - 1) * row_stride + (columns - 1) * column_stride + 1, gap_value);
    // Small whole numbers, whose sums are exact in any order.
    std::minstd_rand random(values.size());
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t j = 0; j < columns; ++j) at(i, j) = float(random() % 17) - 8;
  }

  float& at(int64_t i, int64_t j) { return values[i * row_stride + j * column_stride]; }
  Matrix view() { return {values.data(), row_stride, column_stride}; }
};

/// Tries one size with every layout and kernel. Bias and accumulation come and go with the sizes.
void expect_exact(int64_t m, int64_t n, int64_t k, int threads = 1) {
  for (int layout = 0; layout < 4; ++layout) {
    Owned a(m, k, layout & 1, NAN), b(k, n, layout & 2, NAN), bias(1, n, false, NAN);
    const bool with_bias = (layout + m) & 1, accumulate = (layout + n) & 2;
    Owned before(m, n, false, 0.5f), expected = before;
    for (int64_t i = 0; i < m; ++i)
      for (int64_t j = 0; j < n; ++j) {
        float sum = (with_bias ? bias.at(0, j) : 0) + (accumulate ? before.at(i, j) : 0);
        for (int64_t p = 0; p < k; ++p) sum += a.at(i, p) * b.at(p, j);
        expected.at(i, j) = sum;
        if (!accumulate) before.at(i, j) = NAN;
      }
    for (const GemmKernel& kernel : gemm_kernels()) {
      Owned c = before;
      gemm({m, n, k, a.view(), b.view(), c.view(), with_bias ? bias.values.data() : nullptr,
            accumulate},
           threads, thread_each, kernel);
      ASSERT_TRUE(c.values == expected.values)
          << str(kernel.name, ": ", m, " by ", n, " by ", k, ", layout ", layout);
    }
  }
}

TEST(Gemm, EmptySizes) {
  for (int64_t m : {0, 2, 3})
    for (int64_t n : {0, 5})
      for (int64_t k : {0, 4}) expect_exact(m, n, k, 2);
}

TEST(Gemm, EveryTailOfATile) {
  for (int64_t m : {1, 5, 6, 7, 12})
    for (int64_t n = 1; n <= 81; ++n) expect_exact(m, n, 19);
  for (int64_t k = 1; k <= 33; ++k) expect_exact(8, 35, k);
}

TEST(Gemm, SeveralBlocksInEachDirection) {
  expect_exact(401, 21, 37);
  expect_exact(13, 1100, 18);
  expect_exact(7, 70, 1201);
  expect_exact(101, 270, 260);
}

TEST(Gemm, ThreadsCoverTheResultOnce) {
  for (int threads : {2, 3, 8}) {
    expect_exact(130, 131, 127, threads);
    expect_exact(2, 1500, 200, threads);
    expect_exact(1500, 3, 200, threads);
  }
}

TEST(Gemm, BitsDoNotDependOnThreads) {
  const int64_t m = 67, n = 150, k = 700;
  Owned a(m, k, false, 0), b(k, n, true, 0), c(m, n, false, 0);
  for (float& value : a.values) value /= 7; // Now the order of a sum matters.
  const auto problem = [&](int threads) {
    Owned result = c;
    gemm({m, n, k, a.view(), b.view(), result.view(), b.values.data(), true}, threads, thread_each);
    return result.values;
  };
  const std::vector<float> alone = problem(1);
  for (int threads : {1, 2, 5, 16}) EXPECT_TRUE(problem(threads) == alone) << threads;
}

TEST(Gemm, BroadcastOperandsAndInfinities) {
  float a[] = {1, INFINITY}, b[] = {2, 0, -3}, c[6];
  gemm({2, 3, 4, {a, 1, 0}, {b, 0, 1}, {c, 3, 1}, nullptr, false}, 1, nullptr);
  EXPECT_EQ(std::vector(c, c + 4), (std::vector<float>{8, 0, -12, INFINITY}));
  EXPECT_TRUE(std::isnan(c[4]));
  EXPECT_EQ(c[5], -INFINITY);
}

} // namespace
} // namespace hotpass::cpu
