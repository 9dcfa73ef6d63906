#pragma once

#include "kernel/kernel.h"

// The text form of kernels, which docs/ir.md describes. `to_string` gives it without the symbols.
namespace hotpass {

std::string to_string(Code code);

/// The kernel, after declarations of its symbols.
std::string to_standalone_string(const Kernel& kernel);

/// Reads and verifies that. Bad text gets an `Error` that gives its line or its instruction.
Kernel parse_kernel(std::string_view text);

} // namespace hotpass
