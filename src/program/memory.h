#pragma once

#include "fusion/plan.h"

namespace hotpass {

/// Values for symbols, by name. A symbol that is left out has its hint.
using SymbolValues = std::map<std::string, int64_t, std::less<>>;
int64_t evaluate(Expr e, const SymbolValues& values);

/// When one buffer is in memory. Time counts a program's actions.
struct Lifetime {
  enum Role : uint8_t { input, temporary, output, saved, gradient };

  Role role = temporary;
  Device device;
  Expr bytes; ///< 0 for what is not a tensor, or is a view of another buffer.
  size_t begin = 0;
  size_t end = 0; ///< The first action that no longer has it.
  Origin origin;  ///< Of the value that it holds.
};

/// What a program, or a whole training step, holds at each moment, for any sizes. The workspaces of
/// libraries are not in it.
struct MemoryPlan {
  size_t length = 0;
  std::vector<Lifetime> lifetimes; ///< One for each buffer.
  std::vector<int> parameters;     ///< Their buffers.
  std::vector<int> results;        ///< Their buffers, or -1 for those that have none.

  /// The bytes held on `device` during each action, and then after the last.
  std::vector<int64_t> profile(Device device, const SymbolValues& values = {}) const;
  int64_t peak(Device device, const SymbolValues& values = {}) const;
  /// The bytes on `device` that the caller brings.
  int64_t input_bytes(Device device, const SymbolValues& values = {}) const;
};

/// The bytes from a tensor's first element to the end of its last.
Expr span_bytes(const Type& type);

/// The caller is taken to hold the inputs throughout.
MemoryPlan plan_memory(Plan& plan);

/// Forward and then backward, whose actions follow forward's. The caller is taken to hold forward's
/// inputs and outputs throughout. Backward frees each saved tensor after its last use.
MemoryPlan plan_step(const MemoryPlan& forward, const MemoryPlan& backward, size_t saved_tensors,
                     size_t saved_sizes);

} // namespace hotpass
