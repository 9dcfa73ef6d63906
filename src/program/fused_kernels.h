#pragma once

#include "program/program.h"

namespace hotpass {

/// Turns the kernels of a plan into routines, and generates each distinct one once.
class RoutineTable {
public:
  RoutineTable(const Plan& plan, const Options& options, std::vector<Routine>& routines)
      : plan_(plan), options_(options), routines_(routines) {}

  /// A routine, and what one statement passes to it.
  struct Use {
    size_t routine;
    std::vector<int> buffers;
    Shape sizes;
  };
  Use find(const Statement& statement);

private:
  const Plan& plan_;
  const Options& options_;
  std::vector<Routine>& routines_;
  std::unordered_map<std::string, size_t> known_;
};

} // namespace hotpass
