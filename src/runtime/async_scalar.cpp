#include "runtime/async_scalar.h"

#include <atomic>
#include <utility>

namespace hotpass::torch {
namespace {

/// How many forwards may be waiting for their backward.
constexpr int64_t kBoxes = 256;

struct Box {
  std::mutex mutex;
  int64_t ticket = -1;
  Device device;
  std::optional<cuda::Event> arrival;
};

struct Mailbox {
  std::atomic<int64_t> tickets = 0;
  std::array<Box, kBoxes> boxes;
  int64_t* counts = static_cast<int64_t*>(cuda::pinned_memory(kBoxes * sizeof(int64_t)));
};

/// A GPU must be current. Never destroyed: at exit, the driver may be torn down first.
Mailbox& mailbox() {
  static auto& instance = *new Mailbox;
  return instance;
}

/// Empty if a later count has taken the ticket's place.
std::optional<int64_t> await_count(Frame& frame, int64_t ticket) {
  if (ticket < 0) return -1 - ticket;
  Box& box = mailbox().boxes[ticket % kBoxes];
  std::scoped_lock lock(box.mutex);
  if (box.ticket != ticket || !box.arrival) return std::nullopt;
  if (cuda::is_capturing(frame.use(box.device))) return 0;
  box.arrival->wait();
  return mailbox().counts[ticket % kBoxes];
}

} // namespace

int64_t post(Frame& frame, const View& count) {
  if (!count.device.is_cuda()) return -1 - *static_cast<const int64_t*>(frame.data(count));
  cuda::Stream stream = frame.use(count.device);
  if (cuda::is_capturing(stream)) return -1; // A replay may have other labels.
  int64_t ticket = mailbox().tickets++;
  Box& box = mailbox().boxes[ticket % kBoxes];
  std::scoped_lock lock(box.mutex);
  if (box.arrival) box.arrival->wait(); // Or a late copy on another stream could overwrite ours.
  if (!box.arrival || box.device != count.device) box.arrival.emplace();
  box.device = count.device;
  box.ticket = ticket;
  cuda::copy_to_host(mailbox().counts + ticket % kBoxes, frame.data(count), sizeof(int64_t),
                     stream);
  box.arrival->record(stream);
  return ticket;
}

int64_t Collector::collect(Frame& frame, int64_t ticket, int64_t source) {
  std::unique_lock lock(mutex_);
  int64_t previous = std::exchange(previous_.try_emplace(source, -1).first->second, ticket);
  lock.unlock();
  if (may_guess_ && std::min(previous, ticket) >= 0 && await_count(frame, previous) == 0) return 0;
  return await_count(frame, ticket).value_or(0);
}

} // namespace hotpass::torch
