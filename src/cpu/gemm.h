#pragma once

#include <cstdint>
#include <vector>

/// Our own float32 matmul. The BLAS inside torch leaves much of an AMD core idle.
namespace hotpass::cpu {

struct Matrix {
  float* data;
  int64_t row_stride, column_stride;
};

/// Calls `body` on ranges that together cover [0, count), and returns when all are done.
using ParallelFor = void (*)(int64_t count, void (*body)(int64_t begin, int64_t end, void* context),
                             void* context);

template <class Task> void for_each_task(ParallelFor parallel_for, int64_t count, Task task) {
  parallel_for(
      count,
      [](int64_t begin, int64_t end, void* context) {
        for (int64_t index = begin; index < end; ++index) (*static_cast<Task*>(context))(index);
      },
      &task);
}

/// c = a @ b + bias, where a is m by k and b is k by n.
struct Gemm {
  int64_t m, n, k;
  /// c has column_stride 1 and overlaps no input. a and b have one unit stride each.
  Matrix a, b, c;
  const float* bias; ///< n values, or null.
  bool accumulate;   ///< Adds to c. Otherwise c is never read.
};

/// Whether this processor has the vector instructions that make `gemm` worth calling.
bool has_gemm();

/// Every sum is taken in an order that depends only on k, so the result has the same bits on every
/// run and for any number of threads. `parallel_for` is not used when `threads` is 1.
void gemm(const Gemm& problem, int threads, ParallelFor parallel_for);

/// The GEMM on one thread, compiled for one instruction set.
struct GemmKernel {
  const char* name;
  void (*run)(const Gemm&);
};

/// The kernels that this processor can run. `gemm` takes the first, unless it is given one.
const std::vector<GemmKernel>& gemm_kernels();
void gemm(const Gemm& problem, int threads, ParallelFor parallel_for, const GemmKernel& kernel);

} // namespace hotpass::cpu
