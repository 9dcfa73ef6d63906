#pragma once

#include "sharding/schedule.h"

namespace hotpass::sharding {

/// Time in a training step. It counts the actions of forward and then those of backward, with one
/// more for each layer that they do not show.
using Tick = size_t;

struct Span {
  Tick begin = 0, end = 0;
};

/// Units that share their collectives, and when a step uses them.
struct Bucket {
  std::vector<int> units;
  Unit total;
  Span forward;
  std::optional<Span> backward;
  Tick ready = 0;            ///< When all its gradients are.
  int64_t counted_bytes = 0; ///< How much of those is in `Timeline::bytes`, from then on.
};

struct Timeline {
  std::vector<int64_t> bytes;  ///< What the programs hold at each tick.
  Tick turn = 0;               ///< The first tick of backward.
  std::vector<Bucket> buckets; ///< In the order of forward.
};

/// The step that `request` describes, with a bucket for each unit.
Timeline make_timeline(const Request& request);

/// Merges neighbouring buckets that are too small to be worth a collective each.
Timeline merge_small(Timeline timeline);

} // namespace hotpass::sharding
