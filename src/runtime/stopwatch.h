#pragma once

#include <chrono>

#include "runtime/frame.h"

namespace hotpass::runtime {

/// The time of each action in one run of a program. On a GPU it records events, and nothing waits
/// for them until the times are asked for.
class Stopwatch {
public:
  explicit Stopwatch(const Program& program) : program_(program), laps_(program.actions.size()) {}

  /// Whether a program's run of this number, from 1, is timed. Few are, so timing costs nothing.
  static bool is_due(uint64_t run);

  void start(Frame& frame, size_t action);
  void stop(Frame& frame, size_t action);
  /// Notes that the run has paused before this action, as it does for collectives.
  void pause(size_t action) { laps_[action].follows_pause = true; }
  /// False if the work was captured into a CUDA graph instead of run.
  bool is_valid() const { return is_valid_; }

  struct Seconds {
    double paused; ///< Before the action.
    double working;
  };
  std::vector<Seconds> seconds() const;

  std::vector<int64_t> sizes; ///< Those of the run, by `SizeSlot`.

private:
  using Clock = std::chrono::steady_clock;
  struct Events {
    cuda::Event start, stop;
  };
  struct Lap {
    Clock::time_point start, stop;
    std::unique_ptr<Events> events;
    Device device;
    bool follows_pause = false;
  };

  const Program& program_;
  std::vector<Lap> laps_;
  bool is_valid_ = true;
};

} // namespace hotpass::runtime
