#include "runtime/stopwatch.h"

#include <bit>

namespace hotpass::runtime {

bool Stopwatch::is_due(uint64_t run) {
  return run == 2 || (std::has_single_bit(run) && std::countr_zero(run) % 3 == 0);
}

void Stopwatch::start(Frame& frame, size_t action) {
  Lap& lap = laps_[action];
  lap.device = program_.actions[action].device;
  if (lap.device.is_cuda()) {
    cuda::Stream stream = frame.use(lap.device);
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
  if (lap.events) lap.events->stop.record(frame.use(lap.device));
}

std::vector<Stopwatch::Seconds> Stopwatch::seconds() const {
  using Duration = std::chrono::duration<double>;
  std::vector<Seconds> result(laps_.size());
  for (size_t k = 0; k < laps_.size(); ++k) {
    const Lap& lap = laps_[k];
    result[k].working = lap.events ? lap.events->stop.milliseconds_since(lap.events->start) / 1e3
                                   : Duration(lap.stop - lap.start).count();
    if (k == 0 || !lap.follows_pause) continue;
    const Lap& before = laps_[k - 1];
    result[k].paused = lap.events && before.device == lap.device
                           ? lap.events->start.milliseconds_since(before.events->stop) / 1e3
                           : Duration(lap.start - before.stop).count();
  }
  return result;
}

} // namespace hotpass::runtime
