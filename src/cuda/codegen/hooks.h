#pragma once

#include "cuda/codegen/expressions.h"

namespace hotpass::cuda {

/// Prints a hook (kernel/hook.h) as CUDA C++, for any template. A thread evaluates a hook on a run
/// of `kRun` elements at once, so each value is an array:
///
///     f32 v7[kRun]; EACH(l, kRun) v7[l] = __fmul_rn(v5[l], v6[l]);
///
/// The arithmetic is the same everywhere. A template says how inputs and memory are reached.
class HookPrinter {
public:
  /// Gives the statements for an instruction that is not arithmetic, or "" if it needs none.
  using Binding = std::function<std::string(Id, const Instruction&)>;

  explicit HookPrinter(std::vector<Instruction> code) : code_(std::move(code)) {}

  /// The statements of all instructions for which `wanted` holds, if that is given.
  std::string print(const Binding& bind, const std::function<bool(Id)>& wanted = {}) const;

  static std::string array(Id id) { return str('v', id); }
  /// Element `l` of a value.
  static std::string element(Id id) { return array(id) + "[l]"; }
  /// Starts a line that declares a value.
  std::string declare(Id id) const;
  /// A line that gives each element `l` of a value.
  std::string define(Id id, std::string_view value) const;

private:
  std::string arithmetic(const Instruction& i) const;

  std::vector<Instruction> code_;
};

} // namespace hotpass::cuda
