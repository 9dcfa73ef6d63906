#pragma once

#include <nanobind/nanobind.h>

#include "program/compilation.h"
#include "runtime/runner.h"

namespace hotpass {

/// A step's actions, code and buffers, as of its latest timed run, in Python's plain data.
nanobind::dict describe(const Compilation& compilation, const runtime::Runner& forward,
                        const runtime::Runner* backward);

} // namespace hotpass
