#pragma once

#include "kernel/source.h"
#include "kernel/variant.h"

namespace hotpass::cuda {

/// The largest `index_magnitude` for 32-bit arithmetic. It leaves room for a loop's last stride.
constexpr int64_t kLargestNarrowIndex = (int64_t{1} << 31) - (int64_t{1} << 26);

/// The types and functions that generated code uses. It needs `kAcross` and `kDown`.
std::string_view prelude();

inline DType index_type(Variant variant) {
  return variant == Variant::usual ? DType::i32 : DType::i64;
}

/// CUDA C++ for a kernel. All variants take the same grid.
KernelSource generate(const KernelSpec& spec, Variant variant);

} // namespace hotpass::cuda
