#include "runtime/gemm_race.h"

#include <chrono>
#include <cmath>

#include "cpu/gemm.h"

namespace hotpass::runtime {
namespace {

// A linear layer that takes each thread about a millisecond.
constexpr int64_t kRowsPerThread = 192;
constexpr int64_t kMostRows = 4096;
constexpr int64_t kInputs = 256;
constexpr int64_t kOutputs = 768;
constexpr int kRounds = 7;
/// ATen keeps a close race, since its sums are eager's.
constexpr double kWinningShare = 0.9;

Tensor as_tensor(const cpu::Matrix& matrix, int64_t rows, int64_t columns) {
  const int64_t sizes[] = {rows, columns};
  const int64_t strides[] = {matrix.row_stride, matrix.column_stride};
  return wrap_memory(matrix.data, DType::f32, Device{}, sizes, strides);
}

template <class Work> double seconds_for(const Work& work) {
  auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Times the layer's GEMM and its two gradients.
bool wins_race(int threads) {
  const int64_t rows = std::min(kRowsPerThread * threads, kMostRows);
  std::vector<float> x(rows * kInputs, 1);
  std::vector<float> weight(kOutputs * kInputs, 1);
  std::vector<float> dy(rows * kOutputs, 1);
  std::vector<float> out(std::max(rows, kInputs) * kOutputs);
  auto plain = [](std::vector<float>& m, int64_t width) { return cpu::Matrix{m.data(), width, 1}; };
  auto turned = [](std::vector<float>& m, int64_t width) {
    return cpu::Matrix{m.data(), 1, width};
  };
  const cpu::Gemm problems[] = {
      {rows, kOutputs, kInputs, plain(x, kInputs), turned(weight, kInputs), plain(out, kOutputs)},
      {rows, kInputs, kOutputs, plain(dy, kOutputs), plain(weight, kInputs), plain(out, kInputs)},
      {kOutputs, kInputs, rows, turned(dy, kOutputs), plain(x, kInputs), plain(out, kInputs)}};

  double ours = 0;
  double theirs = 0;
  for (const cpu::Gemm& problem : problems) {
    Tensor a = as_tensor(problem.a, problem.m, problem.k);
    Tensor b = as_tensor(problem.b, problem.k, problem.n);
    Tensor c = as_tensor(problem.c, problem.m, problem.n);
    auto run_ours = [&] { cpu::gemm(problem, threads, parallel_for); };
    auto run_theirs = [&] { check(abi().matmuls.mm_out(c.get(), a.get(), b.get()), "multiply"); };
    // They take turns and count their best, so that other work on the host favours neither.
    double our_best = INFINITY;
    double their_best = INFINITY;
    for (int round = 0; round < kRounds; ++round) {
      our_best = std::min(our_best, seconds_for(run_ours));
      their_best = std::min(their_best, seconds_for(run_theirs));
    }
    ours += our_best;
    theirs += their_best;
  }
  return ours < kWinningShare * theirs;
}

} // namespace

bool is_own_gemm_faster(Frame& frame) {
  const int threads = thread_count();
  return frame.choose(Device{}, str("our gemm on ", threads, " threads"),
                      [&] { return wins_race(threads); }) != 0;
}

} // namespace hotpass::runtime
