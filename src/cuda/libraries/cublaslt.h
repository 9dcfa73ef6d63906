#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "cuda/driver/driver.h"
#include "ir/type.h"
#include "support/choice.h"

namespace hotpass::cuda {

/// A batch of matrices. Strides are in elements, and the row or the column stride is 1.
struct Operand {
  void* data;
  int64_t row_stride, column_stride, batch_stride;
};

/// What a GEMM of float8 factors adds. Both of them run along k in memory.
struct Scaling {
  DType b_input;                 ///< The dtype of b, which need not be that of a.
  const void *a_scale, *b_scale; ///< One f32 each, on the device. They multiply the product.
  bool fast_accumulation;
};

/// What becomes of a GEMM's vector: it is added to each row, or cuBLASLt fills it with the sums of
/// a factor over k. In a weight-gradient GEMM, those are the gradient of the bias.
enum class VectorUse : uint8_t { bias, sums_of_a, sums_of_b };

/// c[m, n] = a[m, k] b[k, n] + bias[n] + addend[m, n], accumulated in float32. No size is 0.
struct Gemm {
  DType input;
  DType output; ///< Equals `input`, or is f32. With float8 it may have 16 bits.
  int64_t batch, m, n, k;
  Operand a, b;
  Operand c;          ///< Its column stride is 1.
  const void* bias;   ///< Of type `output`, or null.
  const void* addend; ///< Laid out like c, and may be c.data; or null.
  std::optional<Scaling> scaling;
  VectorUse use_of_bias = VectorUse::bias;
  bool allows_tf32 = false; ///< For factors of f32.
  /// If set, it gets the result, and c gets GELU's tanh form of that. It is laid out like c.
  void* before_gelu = nullptr;

  DType b_input() const { return scaling ? scaling->b_input : input; }
};

constexpr size_t kBlasWorkspace = size_t{32} << 20;

/// When a small GEMM has its algorithm chosen by timing. That happens once, waits for the
/// stream, and may change the order of summation from then on.
enum class Tuning : uint8_t { never, when_frequent, now };

/// Queues the GEMM through cuBLASLt and makes `device` current. Returns false, having done
/// nothing, if cuBLASLt has no algorithm for it. `workspace` holds kBlasWorkspace bytes, aligned to
/// 256.
bool multiply(const Gemm& problem, int device, Stream stream, void* workspace, Tuning tuning,
              const Choose& choose);

} // namespace hotpass::cuda
