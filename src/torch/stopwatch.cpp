#include "torch/stopwatch.h"

#include <bit>

#include "runtime/account.h"

namespace hotpass::torch {

bool Stopwatch::is_due(uint64_t run) {
  return run == 2 || (std::has_single_bit(run) && std::countr_zero(run) % 3 == 0);
}

void Stopwatch::start(Frame& frame, size_t action) {
  Lap& lap = laps_[action];
  if (Device device = device_of(program_, program_.actions[action]); device.is_cuda()) {
    cuda::Stream stream = frame.use(device);
    is_valid_ = is_valid_ && !cuda::is_capturing(stream);
    if (!is_valid_) return;
    lap.events = std::make_unique<Events>();
    lap.events->start.record(stream);
  }
  lap.start = Clock::now();
}

void Stopwatch::stop(Frame& frame, size_t action) {
  Lap& lap = laps_[action];
  lap.stop = Clock::now();
  if (lap.events) lap.events->stop.record(frame.use(device_of(program_, program_.actions[action])));
}

std::vector<double> Stopwatch::seconds() const {
  std::vector<double> result;
  result.reserve(laps_.size());
  for (const Lap& lap : laps_) {
    result.push_back(lap.events ? lap.events->stop.milliseconds_since(lap.events->start) / 1e3
                                : std::chrono::duration<double>(lap.stop - lap.start).count());
  }
  return result;
}

} // namespace hotpass::torch
