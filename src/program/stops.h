#pragma once

#include "program/program.h"

namespace hotpass {

/// A place between two actions where a run pauses, so that its caller can deal with groups of
/// inputs and results while the rest of the program is still to come.
struct Stop {
  size_t action = 0;       ///< The next one to run.
  std::vector<int> done;   ///< Groups whose inputs are not read again.
  std::vector<int> ready;  ///< Groups whose results may be taken.
  std::vector<int> needed; ///< Groups whose inputs must now have their memory.
};

/// The stops of `program`, in order. Each parameter and each result is in the group with the given
/// number, or in none if that is negative. A group whose inputs no action reads is never needed.
std::vector<Stop> place_stops(const Program& program, std::span<const int> input_groups,
                              std::span<const int> result_groups);

/// For each buffer, the first action that names it.
std::vector<std::optional<size_t>> first_uses(const Program& program);

} // namespace hotpass
