#include "cpu/gemm.h"

#include <algorithm>
#include <limits>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/gemm_kernel.h"
#include "support/error.h"

namespace hotpass::cpu {
namespace {

using namespace blocked;

// Each tile fills the register file: 6 rows of sums, one row of b and one element of a.
#ifdef __x86_64__
[[gnu::target("avx512f,fma")]] void run_avx512(const Gemm& problem) { Kernel<16, 4>::run(problem); }
[[gnu::target("avx2,fma")]] void run_avx2(const Gemm& problem) { Kernel<8, 2>::run(problem); }

constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;

/// Whether the processor has FMA and `feature`, and the system saves the registers in `state`.
/// __builtin_cpu_supports finds nothing in a library linked by Zig, as the wheel's is.
[[gnu::target("xsave")]] bool supports(unsigned feature, unsigned state) {
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_FMA) || !(ecx & bit_OSXSAVE))
    return false;
  return (__builtin_ia32_xgetbv(0) & state) == state &&
         __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & feature);
}
#endif
void run_128_bits(const Gemm& problem) { Kernel<4, 4>::run(problem); }

/// Below this many multiplications, a thread costs more to wake than it saves.
constexpr double kWorkPerThread = 1 << 18;
/// Packing a column of b, or fetching a row of a, takes about as long as this many dot products.
constexpr int64_t kEdgeCost = 16;
/// Threads split c at whole cache lines.
constexpr int64_t kColumnUnit = 16;

/// Gives each thread one rectangle of c. None splits k, which would change the order of the sums.
struct Grid {
  const Gemm& problem;
  const GemmKernel& kernel;
  int64_t rows = 0, columns = 0;

  Grid(const Gemm& problem, const GemmKernel& kernel, int64_t threads)
      : problem(problem), kernel(kernel) {
    int64_t least = std::numeric_limits<int64_t>::max();
    for (int64_t down = 1; down <= threads; ++down) {
      const int64_t height = share(problem.m, down, kTileRows);
      const int64_t width = share(problem.n, threads / down, kColumnUnit);
      const int64_t cost = height * width + kEdgeCost * (height + width);
      if (cost >= least) continue;
      least = cost;
      rows = height;
      columns = width;
    }
  }

  int64_t across() const { return divide_up(problem.n, columns); }
  int64_t size() const { return divide_up(problem.m, rows) * across(); }

  void run(int64_t index) const {
    const int64_t row = index / across() * rows, column = index % across() * columns;
    Gemm part = problem;
    part.m = std::min(rows, problem.m - row);
    part.n = std::min(columns, problem.n - column);
    part.a = from(problem.a, row, 0);
    part.b = from(problem.b, 0, column);
    part.c = from(problem.c, row, column);
    if (part.bias) part.bias += column;
    kernel.run(part);
  }
};

void add_bias_alone(const Gemm& problem) {
  for (int64_t i = 0; i < problem.m; ++i) {
    float* row = from(problem.c, i, 0).data;
    for (int64_t j = 0; j < problem.n; ++j)
      row[j] = (problem.accumulate ? row[j] : 0) + (problem.bias ? problem.bias[j] : 0);
  }
}

bool has_unit_stride(const Matrix& matrix) {
  return matrix.row_stride == 1 || matrix.column_stride == 1;
}

} // namespace

const std::vector<GemmKernel>& gemm_kernels() {
  static const std::vector<GemmKernel> kernels = [] {
    std::vector<GemmKernel> usable;
#ifdef __x86_64__
    if (supports(bit_AVX512F, kZmmState)) usable.push_back({"avx512", run_avx512});
    if (supports(bit_AVX2, kYmmState)) usable.push_back({"avx2", run_avx2});
#endif
    usable.push_back({"128_bits", run_128_bits});
    return usable;
  }();
  return kernels;
}

bool has_gemm() {
#ifdef __aarch64__
  return true; // NEON has the 32 registers and the fused multiply-add that 128-bit tiles need.
#else
  return gemm_kernels().size() > 1;
#endif
}

void gemm(const Gemm& problem, int threads, ParallelFor parallel_for) {
  gemm(problem, threads, parallel_for, gemm_kernels().front());
}

void gemm(const Gemm& problem, int threads, ParallelFor parallel_for, const GemmKernel& kernel) {
  if (problem.m == 0 || problem.n == 0) return;
  HOTPASS_ASSERT(problem.c.column_stride == 1);
  if (problem.k == 0) return add_bias_alone(problem);
  HOTPASS_ASSERT(has_unit_stride(problem.a) && has_unit_stride(problem.b));

  const double work = double(problem.m) * double(problem.n) * double(problem.k);
  const auto useful_threads = int64_t(std::min<double>(threads, work / kWorkPerThread));
  if (useful_threads <= 1) return kernel.run(problem);
  Grid grid(problem, kernel, useful_threads);
  for_each_task(parallel_for, grid.size(), [&](int64_t index) { grid.run(index); });
}

} // namespace hotpass::cpu
