#pragma once

#include <mutex>

#include "templates/attention/problem.h"

namespace hotpass {

/// Gives plain attention to cuDNN or to ATen's flash kernel where one is faster than our kernel.
///
/// cuDNN takes long to build a plan for a shape. So a shape is timed only once it has come several
/// times in a row, and lengths that keep changing stay with our kernel.
class LibraryRace {
public:
  /// `tensors` are the operands that `runtime.attend` takes.
  LibraryRace(DType element, std::vector<Argument> tensors)
      : element_(element), tensors_(std::move(tensors)) {}

  /// Runs the attention on the winner. `ours` runs our kernel.
  void run(const AttentionProblem& problem, Queue& queue, const std::function<void()>& ours);

private:
  bool recurs(const std::string& shape);

  DType element_;
  std::vector<Argument> tensors_;
  std::mutex mutex_;
  std::string last_shape_;
  int repeats_ = 0;
};

} // namespace hotpass
