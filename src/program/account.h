#pragma once

#include "program/program.h"

namespace hotpass {

/// One action of a program in one run, as a report shows it.
struct ActionAccount {
  const Action& action;
  std::string name;
  std::vector<const Origin*> origins; ///< Each once.
  std::optional<size_t> after;        ///< The last action that writes something that it reads.
  /// What a fused kernel reads and writes, and the arithmetic of a GEMM. 0 if not known.
  int64_t bytes = 0, flops = 0;
};

/// `sizes` are those of a run, or empty if there has been none.
std::vector<ActionAccount> account_for(const Program& program, const std::vector<int64_t>& sizes);

} // namespace hotpass
