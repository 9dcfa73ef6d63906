#pragma once

#include "bindings/python_host.h"
#include "program/stops.h"
#include "runtime/runner.h"

namespace hotpass {

/// A program that Python can call.
struct Callable {
  Callable(Program program, const nb::object& python)
      : host(std::make_shared<PythonHost>(python)), runner(std::move(program), host) {}

  std::shared_ptr<PythonHost> host;
  runtime::Runner runner;
  /// Has one more reference for each run that waits for its backward.
  std::shared_ptr<void> waiting = std::make_shared<char>();
};

/// Adds the ways to run a program: at one go, or from stop to stop.
void bind_runs(nb::module_& m, nb::class_<Callable>& callable);

/// A stop as Python has it: the action, and the groups that are done, ready and needed.
using StopTuple = std::tuple<size_t, std::vector<int>, std::vector<int>, std::vector<int>>;
std::vector<StopTuple> to_tuples(const std::vector<Stop>& stops);

} // namespace hotpass
