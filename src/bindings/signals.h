#pragma once

#include <nanobind/nanobind.h>

#include "support/interrupt.h"

namespace hotpass {

/// Python's signal handlers get to run, so Ctrl-C ends the work.
struct HandlingSignals : Interruptible {
  HandlingSignals()
      : Interruptible([] {
          nanobind::gil_scoped_acquire locked;
          if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
        }) {}
};

/// For every call that compiles.
using Unlocked = nanobind::call_guard<nanobind::gil_scoped_release, HandlingSignals>;

} // namespace hotpass
