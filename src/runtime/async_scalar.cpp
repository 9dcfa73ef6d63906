#include "runtime/async_scalar.h"

#include <atomic>
#include <utility>

namespace hotpass::runtime {
namespace {

/// How many forwards may be waiting for their backward.
constexpr int64_t kScalarSlots = 256;

struct ScalarSlot {
  std::mutex mutex;
  int64_t handle = -1;
  Device device;
  std::optional<cuda::Event> arrival;
};

struct ScalarSlots {
  std::atomic<int64_t> handles = 0;
  std::array<ScalarSlot, kScalarSlots> slots;
  int64_t* counts = static_cast<int64_t*>(cuda::pinned_memory(kScalarSlots * sizeof(int64_t)));
};

/// A GPU must be current. Never destroyed: at exit, the driver may be torn down first.
ScalarSlots& scalar_slots() {
  static auto& instance = *new ScalarSlots;
  return instance;
}

/// Empty if a later count has taken the handle's place.
std::optional<int64_t> await_count(Frame& frame, int64_t handle) {
  if (handle < 0) return -1 - handle;
  ScalarSlot& slot = scalar_slots().slots[handle % kScalarSlots];
  std::scoped_lock lock(slot.mutex);
  if (slot.handle != handle || !slot.arrival) return std::nullopt;
  if (cuda::is_capturing(frame.use(slot.device))) return 0;
  slot.arrival->wait();
  return scalar_slots().counts[handle % kScalarSlots];
}

} // namespace

int64_t post(Frame& frame, const View& count) {
  if (!count.device.is_cuda()) return -1 - *static_cast<const int64_t*>(frame.data(count));
  cuda::Stream stream = frame.use(count.device);
  if (cuda::is_capturing(stream)) return -1; // A replay may have other labels.
  int64_t handle = scalar_slots().handles++;
  ScalarSlot& slot = scalar_slots().slots[handle % kScalarSlots];
  std::scoped_lock lock(slot.mutex);
  if (slot.arrival) slot.arrival->wait(); // Or a late copy on another stream could overwrite ours.
  if (!slot.arrival || slot.device != count.device) slot.arrival.emplace();
  slot.device = count.device;
  slot.handle = handle;
  cuda::copy_to_host(scalar_slots().counts + handle % kScalarSlots, frame.data(count),
                     sizeof(int64_t), stream);
  slot.arrival->record(stream);
  return handle;
}

int64_t AsyncScalarReader::collect(Frame& frame, int64_t handle, int64_t source) {
  std::unique_lock lock(mutex_);
  int64_t previous = std::exchange(previous_.try_emplace(source, -1).first->second, handle);
  lock.unlock();
  if (may_guess_ && std::min(previous, handle) >= 0 && await_count(frame, previous) == 0) return 0;
  return await_count(frame, handle).value_or(0);
}

} // namespace hotpass::runtime
