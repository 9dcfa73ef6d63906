#pragma once

#include "runtime/program.h"

namespace hotpass {

/// Turns the kernels of a plan into routines, and generates each distinct one once.
class RoutineTable {
public:
  RoutineTable(const Plan& plan, const Options& options, std::vector<Routine>& routines)
      : plan_(plan), options_(options), routines_(routines) {}

  /// The routine for `step`. `buffers` gets the buffer for each of its parameters.
  size_t find(const Step& step, std::vector<int>& buffers);

private:
  const Plan& plan_;
  const Options& options_;
  std::vector<Routine>& routines_;
  std::unordered_map<std::string, size_t> known_;
};

} // namespace hotpass
