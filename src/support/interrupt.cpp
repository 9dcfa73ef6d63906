#include "support/interrupt.h"

#include <chrono>
#include <utility>

namespace hotpass {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPeriod{100};
constexpr unsigned kCallsForEachReading = 64;

struct Watch {
  Interruptible::Check check = nullptr;
  unsigned calls = 0;
  Clock::time_point due;
};
thread_local Watch watch;

} // namespace

Interruptible::Interruptible(Check check) : outer_(std::exchange(watch.check, check)) {
  watch.due = Clock::now() + kPeriod;
}

Interruptible::~Interruptible() { watch.check = outer_; }

void allow_interrupt() {
  if (watch.check == nullptr || ++watch.calls % kCallsForEachReading != 0) return;
  if (Clock::now() < watch.due) return;
  watch.check();
  watch.due = Clock::now() + kPeriod;
}

} // namespace hotpass
