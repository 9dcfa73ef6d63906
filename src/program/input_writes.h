#pragma once

#include "program/program.h"

// A program writes its inputs in another order than eager does. So when a run fails, the front end
// takes its writes back, and has eager make those that come before the failure.
namespace hotpass {

/// The positions of the inputs that the first `actions` actions write into, by their first writes.
std::vector<int> inputs_written_by(const Program& program, size_t actions);

/// How many actions it takes to get past the last one that bad data can make throw.
size_t count_fallible_actions(const Program& program);

} // namespace hotpass
