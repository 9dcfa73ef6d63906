#pragma once

#include "fusion/plan.h"

namespace hotpass {

/// A GEMM's epilogue (kernel/hook.h) that is being put together from the kernels after it.
class Epilogue {
public:
  /// It starts by storing the result, so that later loads of that get its value. New buffers get
  /// the numbers from `first_new_buffer` on.
  Epilogue(const Statement& gemm, Expr part_distance, int first_new_buffer);

  /// Takes as much of `whole` as it can, and gives the kernel that must still run afterwards, which
  /// may be empty. Gives nothing if it has taken nothing.
  std::optional<Kernel> take(const Kernel& whole);

  Kernel kernel;
  Expr part_distance;            ///< Or 0, if it takes the result as one part.
  std::vector<Type> new_buffers; ///< For the partial results of reductions.

private:
  bool take_flat(const Kernel& flat);
  std::optional<Kernel> take_reductions(const Kernel& whole);
  std::optional<Kernel> take_first_walk(const Kernel& whole);
  KernelBuilder copy() const;
  bool accept(const KernelBuilder& out);

  const Statement* gemm_;
  int first_new_buffer_;
};

} // namespace hotpass
