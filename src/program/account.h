#pragma once

#include "program/program.h"

namespace hotpass {

/// What one action of a program is, as a report shows it.
struct ActionAccount {
  std::string kind; ///< "kernel", "product", "attention", "call" or "check".
  std::string name;
  Device device;
  std::vector<const Origin*> origins; ///< Each once.
  /// Why a kernel is not a part of the action that it comes `after`, or why a call has no kernel.
  std::string reason;
  std::optional<size_t> after; ///< The last action that writes something that it reads.
  /// What a kernel reads and writes, and the arithmetic of a product. 0 if not known.
  int64_t bytes = 0, flops = 0;
};

/// `sizes` are those of a run, or empty if there has been none.
std::vector<ActionAccount> account_for(const Program& program, const std::vector<int64_t>& sizes);

/// Where an action does its work.
Device device_of(const Program& program, const Program::Action& action);

} // namespace hotpass
