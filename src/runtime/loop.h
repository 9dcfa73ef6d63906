#pragma once

#include "program/loop.h"
#include "runtime/runner.h"

namespace hotpass::runtime {

/// Runs a loop (ir/loop.h), with one run of its body for each iteration.
class LoopRunner {
public:
  LoopRunner(const Node& loop, LoopPrograms programs, const std::shared_ptr<Host>& host);

  /// Gives an item for each of the loop's results. `frame` is that of the program around it.
  std::vector<Item> run(const Frame& frame, const Arguments& arguments);

private:
  const Node& loop_;
  std::optional<Runner> condition_;
  Runner body_;
  std::vector<size_t> stacks_;
};

/// Whether `call` is an `item()` that `read_integer` can do.
bool reads_integer(const Node& call);

/// The value of an integer, or of a 0-d integer or bool tensor. It waits for a GPU.
int64_t read_integer(const Frame& frame, Item item);

} // namespace hotpass::runtime
