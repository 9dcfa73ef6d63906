// Runs float32_head.cuh: on a CPU with a thread for each head, or on a GPU with a block for each.

#include <cmath>
#include <numeric>

#include "cpu/vectors.h"
#include "cuda/arch/sources.h"
#include "templates/recurrence/recurrence.h"

namespace hotpass::recurrence {
namespace {

#define DEVICE [[gnu::always_inline]]
#include "templates/recurrence/float32_head.cuh"
#undef DEVICE

constexpr std::string_view kHeadText =
#include "templates/recurrence/float32_head.cuh.inc"
    ;
constexpr std::string_view kBlockText =
#include "templates/recurrence/float32_block.cuh.inc"
    ;

struct ThreadTeam {
  /// Loops of this fixed length become vector instructions.
  static constexpr int kLanes = 8;

  template <class F> [[gnu::always_inline]] static void each(int count, F f) {
    for (int i = 0; i < count; ++i) f(i);
  }

  template <class F> [[gnu::always_inline]] static void fill(Matrix c, F f) {
    for (int i = 0; i < c.rows; ++i) {
      int j = 0;
      for (; j + kLanes <= c.columns; j += kLanes) {
        float values[kLanes];
#pragma GCC unroll 8
        for (int l = 0; l < kLanes; ++l) values[l] = f(i, j + l);
        std::memcpy(&c(i, j), values, sizeof values);
      }
      for (; j < c.columns; ++j) c(i, j) = f(i, j);
    }
  }

  template <class F> [[gnu::always_inline]] static void dot_rows(Matrix a, Matrix b, F f) {
    for (int i = 0; i < a.rows; ++i) {
      std::array<float, kLanes> sums{};
      int j = 0;
      for (; j + kLanes <= a.columns; j += kLanes) {
        for (int l = 0; l < kLanes; ++l) sums[l] += a(i, j + l) * b(i, j + l);
      }
      for (; j < a.columns; ++j) sums[0] += a(i, j) * b(i, j);
      f(i, std::accumulate(sums.begin(), sums.end(), 0.0f));
    }
  }

  static void multiply(Matrix c, Matrix a, Matrix b, bool accumulates) {
    auto strided = [](Matrix x) { return cpu::Matrix{x.data, x.row_stride, x.column_stride}; };
    cpu::gemm(
        {c.rows, c.columns, a.columns, strided(a), strided(b), strided(c), nullptr, accumulates}, 1,
        nullptr);
  }
};

[[gnu::always_inline]] inline void run_head(Float32Head<ThreadTeam> head, bool is_backward) {
  is_backward ? head.backward() : head.forward();
}

HeadSizes sizes_of(const Variant& variant) {
  return {variant.key_width, variant.value_width, variant.group, variant.is_delta_rule};
}

class CpuKernels : public Kernels {
public:
  CpuKernels(const Variant& variant, bool is_backward)
      : sizes_(sizes_of(variant)), is_backward_(is_backward) {}

  void launch(const Problem& problem, Queue& queue) const override {
    cpu::for_each_task(queue.parallel_for(), problem.batch * problem.heads, [&](int64_t index) {
      const int64_t states = sizes_.states(problem.length, is_backward_);
      const auto memory = std::make_unique_for_overwrite<float[]>(states + sizes_.scratch());
      cpu::vectorized<run_head>(
          Float32Head<ThreadTeam>(problem, sizes_, index, memory.get(), memory.get() + states),
          is_backward_);
    });
  }

private:
  HeadSizes sizes_;
  bool is_backward_;
};

class BlockKernels : public Kernels {
public:
  BlockKernels(const Variant& variant, bool is_backward, Device device, const Target& target)
      : sizes_(sizes_of(variant)), is_backward_(is_backward),
        shared_bytes_(static_cast<int>(sizeof(float)) * sizes_.scratch()) {
    if (shared_bytes_ + kMatmulBytes > target.shared_bytes()) shared_bytes_ = 0;
    const std::string name = str("hotpass_recurrence_float32", is_backward ? "_backward" : "");
    // It uses none of the instructions that only Ampere has.
    std::string text = str("#define KERNEL_NAME ", name, '\n', cuda::warp_source(DType::f16),
                           "namespace recurrence {\nconstexpr int kThreads = ", kBlockThreads,
                           ";\nconstexpr bool kIsBackward = ", is_backward,
                           ", kSharesScratch = ", shared_bytes_ > 0, ";\n", variant.source(),
                           kHeadText, kBlockText, "}\n");
    routines = {std::make_shared<const Routine>(Routine{name, std::move(text), device, true})};
  }

  size_t workspace_bytes(const Problem& problem) const override {
    return sizeof(float) * problem.batch * problem.heads *
           (sizes_.states(problem.length, is_backward_) + sizes_.scratch());
  }

  void launch(const Problem& problem, Queue& queue) const override {
    queue.submit(kernel_call(queue.function(0), problem.batch * problem.heads, kBlockThreads,
                             shared_bytes_, problem));
  }

private:
  static constexpr int kBlockThreads = 256;
  static constexpr int kMatmulBytes = 22 << 10; ///< The tiles of `BlockTeam::multiply`.

  HeadSizes sizes_;
  bool is_backward_;
  int shared_bytes_;
};

} // namespace

std::unique_ptr<Kernels> float32_kernels(const Variant& variant, bool is_backward, Device device,
                                         const Target& target) {
  if (target.cuda) return std::make_unique<BlockKernels>(variant, is_backward, device, target);
  return std::make_unique<CpuKernels>(variant, is_backward);
}

} // namespace hotpass::recurrence
