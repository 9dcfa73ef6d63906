#pragma once

#include <vector>

#include "cuda/arch/hopper.h"

/// Grouped GEMMs for Hopper (sm_90a). They read the groups' ends on the device, gather rows as
/// they load them, and hand each finished row to a generated epilogue.
namespace hotpass::cuda {

#include "templates/grouped_gemm/parameters.cuh"

/// What is compiled in.
struct GroupedVariant {
  enum Form : uint8_t {
    rows,            ///< Each group's rows of `a` times its matrix of `b`, [terms, columns].
    rows_transposed, ///< Likewise, with `b` stored as [columns, terms].
    outer,           ///< For each group, the transpose of its rows of `a` times its rows of `b`.
  };
  Element element; ///< f16 or bf16.
  Form form;
  bool gathers_a, gathers_b; ///< At most one, and `b` only in a weight-gradient GEMM.
  int parts;                 ///< 1, or 2 if the epilogue takes both halves of a row together.
  std::string epilogue;      ///< Defines `Epilogue`, from the pieces in grouped_epilogue.cuh.

  bool operator==(const GroupedVariant&) const = default;
};

/// A batch of matrices that are dense within a row. `data` is aligned to 16 bytes, and the strides
/// are in elements and multiples of 8.
struct GroupedFactor {
  void* data;
  int64_t rows, columns, row_stride, batch_stride;
  const int32_t* index; ///< If it is gathered. An entry that is out of range gives zeros.
};

/// Memory that the epilogue reads or writes, with a row for each row of the result.
struct GroupedAccess {
  void* data;
  int64_t row_bytes;
};

struct GroupedArguments {
  GroupedFactor a, b;
  const int32_t* ends;
  int64_t groups;
  int64_t rows; ///< That the groups share out. Those after the last have a product of zero.
  std::vector<GroupedAccess> accesses;
  void* counter; ///< Four bytes of scratch memory, for a weight-gradient GEMM.
};

/// What a profiler shows.
std::string grouped_name(const GroupedVariant& variant);

/// The text to compile for sm_90a.
std::string grouped_source(const GroupedVariant& variant);

class GroupedProduct {
public:
  /// `module` holds the compiled `grouped_source(variant)`.
  GroupedProduct(const GroupedVariant& variant, const Module& module);

  /// The module's device must be current.
  void run(const GroupedArguments& arguments, Stream stream) const;

private:
  GroupedVariant::Form form_;
  int parts_;
  int multiprocessors_;
  void* function_;
};

} // namespace hotpass::cuda
