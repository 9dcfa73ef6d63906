#include "sharding/buckets.h"

#include <algorithm>

namespace hotpass::sharding {
namespace {

// A collective of this size spends little of its time on latency. A small model still gets several,
// so that they can overlap with its compute.
constexpr int64_t kLargestMerged = 32 << 20;
constexpr int64_t kSmallestMerged = 64 << 10;
constexpr int64_t kLeastBuckets = 8;
constexpr int64_t kNegligible = 32; // A bucket this much below the limit joins any neighbour.

struct Use {
  std::optional<Span> span;
  std::optional<Tick> ready;
};

std::vector<Use> uses_in(const Pass& pass, size_t units, Tick start) {
  std::vector<Use> seen(units);
  for (const Stop& stop : pass.stops) {
    HOTPASS_CHECK(stop.action < pass.bytes.size(), "a stop lies beyond its program");
    Tick now = start + stop.action;
    for (int unit : stop.needed) seen.at(unit).span = Span{now, now + 1};
    for (int unit : stop.ready) seen.at(unit).ready = now;
    for (int unit : stop.done) {
      if (auto& span = seen.at(unit).span) span->end = now;
    }
  }
  return seen;
}

Span hull(Span a, Span b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }

void absorb(Bucket& bucket, const Bucket& next) {
  bucket.units.insert(bucket.units.end(), next.units.begin(), next.units.end());
  bucket.total.bytes += next.total.bytes;
  bucket.total.gradient_bytes += next.total.gradient_bytes;
  bucket.total.state_bytes += next.total.state_bytes;
  bucket.forward = hull(bucket.forward, next.forward);
  if (next.backward)
    bucket.backward = hull(bucket.backward.value_or(*next.backward), *next.backward);
  bucket.ready = std::max(bucket.ready, next.ready);
  bucket.counted_bytes += next.counted_bytes;
}

} // namespace

Timeline make_timeline(const Request& request) {
  size_t count = request.units.size();
  std::vector<Use> forward = uses_in(request.forward, count, 1);
  size_t unseen = 0;
  for (size_t k = 0; k < count; ++k)
    unseen += request.units[k].is_layer && !forward[k].span ? 1 : 0;

  Timeline timeline;
  auto append = [&](const Pass& pass, size_t extra) {
    timeline.bytes.insert(timeline.bytes.end(), pass.bytes.begin(), pass.bytes.end());
    timeline.bytes.insert(timeline.bytes.end(), extra, timeline.bytes.back());
  };
  timeline.bytes.push_back(0);
  append(request.forward, 2 * unseen);
  timeline.turn = timeline.bytes.size() - unseen;
  std::vector<Use> backward = uses_in(request.backward, count, timeline.bytes.size());
  append(request.backward, 1);
  Tick last = timeline.bytes.size() - 1;

  for (size_t k = 0; k < count; ++k) {
    Bucket bucket{.units = {static_cast<int>(k)}, .total = request.units[k], .ready = last};
    if (auto span = forward[k].span) {
      bucket.forward = *span;
      bucket.backward = backward[k].span;
      bucket.ready = backward[k].ready.value_or(last);
      if (backward[k].ready && bucket.total.gradient_bytes > 0)
        bucket.counted_bytes = bucket.total.bytes;
    } else if (bucket.total.is_layer) {
      bucket.forward = {timeline.turn - unseen, timeline.turn - unseen + 1};
      bucket.backward = {timeline.turn + unseen - 1, timeline.turn + unseen};
      // Beside a compiled model it is likely to be unused, and must not hold the others up.
      if (request.forward.bytes.empty()) bucket.ready = timeline.turn + unseen;
      --unseen;
    } else {
      bucket.forward = {0, timeline.turn};
      bucket.backward = {timeline.turn, last + 1};
    }
    if (bucket.total.gradient_bytes == 0) bucket.ready = 0;
    timeline.buckets.push_back(std::move(bucket));
  }
  std::ranges::stable_sort(timeline.buckets, {}, [](const Bucket& b) { return b.forward.begin; });
  return timeline;
}

Timeline merge_small(Timeline timeline) {
  int64_t total = 0;
  for (const Bucket& bucket : timeline.buckets) total += bucket.total.bytes;
  int64_t limit = std::clamp(total / kLeastBuckets, kSmallestMerged, kLargestMerged);

  std::vector<Bucket> merged;
  auto can_join = [&](const Bucket& bucket, const Bucket& next) {
    int64_t a = bucket.total.bytes;
    int64_t b = next.total.bytes;
    // One that is in use for long, such as a tied embedding, would keep the other from being freed.
    auto outlasts = [&](const Bucket& x, const Bucket& y) {
      return x.forward.end > y.forward.end && y.total.bytes > limit / kNegligible;
    };
    bool are_alike = bucket.backward.has_value() == next.backward.has_value();
    return !outlasts(bucket, next) &&
           ((are_alike && a + b <= limit) || b <= limit / kNegligible || a <= limit / kNegligible);
  };
  for (Bucket& next : timeline.buckets) {
    // Kinds may alternate, as in layers with frozen 16-bit weights and 32-bit adapters.
    auto last = std::find_if(merged.rbegin(), merged.rend(),
                             [&](const Bucket& b) { return b.total.kind == next.total.kind; });
    if (last != merged.rend() && can_join(*last, next)) {
      absorb(*last, next);
    } else {
      merged.push_back(std::move(next));
    }
  }
  timeline.buckets = std::move(merged);
  return timeline;
}

} // namespace hotpass::sharding
