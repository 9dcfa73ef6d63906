#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace hotpass {

/// Times some ways to do one thing, and gives the winner's number.
using Race = std::function<int64_t()>;

/// Gives the winner that is on record for `question` on this machine, or runs the race and records
/// its winner. The question must hold all else that the winner depends on.
using Choose = std::function<int64_t(const std::string& question, const Race& race)>;

} // namespace hotpass
