#pragma once

#include "program/program.h"

namespace hotpass {

/// The compiled regions of a loop (ir/loop.h).
struct LoopPrograms {
  std::optional<Program> condition;
  /// Takes one row of each stack after its own parameters, and writes into it. It returns only the
  /// carried values, each in new memory.
  Program body;
  std::vector<size_t> stacks; ///< The loop's results that the body fills.
};

/// `is_used` says which of the loop's results anything reads.
std::shared_ptr<LoopPrograms> compile_loop(const Node& loop, const std::vector<bool>& is_used,
                                           const Options& options);

} // namespace hotpass
