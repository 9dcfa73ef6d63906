#pragma once

#include "fusion/plan.h"

/// Speculation: the GPU starts on a forward while the host still checks Dynamo's guards.
///
/// The guards may then fail, so what runs ahead must leave no trace. It writes into no input, calls
/// no Python function, and stops the GPU for no value that an input could hold.
namespace hotpass {

/// As `HOTPASS_SKIP` spells it.
constexpr std::string_view kSpeculation = "speculate";

/// The first actions of a program, which may run on inputs that no guard has accepted yet. Their
/// sizes must be those of an earlier run.
struct SpeculativePrefix {
  size_t actions = 0;
  Device device;
  bool draws = false; ///< From the generator of `device`.
};

/// Finds a prefix that lasts about as long as the guards do, or none if that would gain nothing.
///
/// A kernel in it that checks an index from the inputs takes 0 in place of a bad one. The check
/// moves into a kernel of its own, which is the first after the prefix.
SpeculativePrefix plan_speculation(Plan& plan, const Options& options);

} // namespace hotpass
