#include <random>

#include "graphs.h"
#include "sharding/schedule.h"

namespace hotpass::sharding {
namespace {

constexpr int64_t kLayer = 64 << 20;

/// Equal layers, each with one action forward and one backward, which save `activations` bytes.
Request stack(int stage, int layers, int64_t activations = kLayer) {
  Request request{.zero_stage = stage, .fixed_bytes = layers * kLayer / 8};
  request.forward.stops.resize(layers + 1);
  request.backward.stops.resize(layers + 1);
  for (int k = 0; k <= layers; ++k) {
    request.forward.stops[k].action = request.backward.stops[k].action = k;
    request.forward.bytes.push_back(k * activations);
    request.backward.bytes.push_back((layers - k) * activations + std::min(k + 1, layers) * kLayer);
  }
  for (int k = 0; k < layers; ++k) {
    request.units.push_back({kLayer, kLayer, kLayer / 4, 0, true, 8});
    request.forward.stops[k].needed = request.forward.stops[k + 1].done = {k};
    Stop& after = request.backward.stops[layers - k];
    request.backward.stops[layers - k - 1].needed = after.done = after.ready = {k};
  }
  return request;
}

std::string text(const std::vector<Entry>& entries) {
  return join(entries, ", ",
              [](Entry entry) { return str(name_of(entry.kind), ' ', entry.bucket); });
}

int64_t count(const std::vector<Entry>& entries, Entry::Kind kind) {
  return std::ranges::count(entries, kind, &Entry::kind);
}

Schedule with_budget(Request request, int64_t budget) {
  request.budget = budget;
  return plan(request);
}

TEST(Sharding, ZeroThreeAllGathersOneAheadAndReleasesAfterTheLastUse) {
  Schedule schedule = plan(stack(3, 3));
  EXPECT_EQ(text(schedule.forward),
            "gather 0, gather 1, use 0, release 0, gather 2, use 1, release 1, use 2");
  EXPECT_EQ(text(schedule.backward),
            "gather 1, use 2, release 2, reduce 2, gather 0, use 1, release 1, reduce 1, settle 2, "
            "use 0, release 0, reduce 0, settle 1, settle 0");
}

TEST(Sharding, EarlierStagesOnlyReduceScatterInBackward) {
  EXPECT_EQ(text(plan(stack(2, 2)).forward), "gather 0, gather 1, use 0, use 1");
  EXPECT_EQ(text(plan(stack(2, 2)).backward), "reduce 1, reduce 0, settle 1, settle 0");
}

TEST(Sharding, ALargerBudgetBuysFewerAllGathers) {
  Request request = stack(3, 12);
  int64_t least = with_budget(request, 0).peak_bytes;
  int64_t most = count(with_budget(request, least).backward, Entry::all_gather);
  int64_t between = count(with_budget(request, least + 8 * kLayer).backward, Entry::all_gather);
  EXPECT_TRUE(0 < between && between < most) << between;
  EXPECT_EQ(count(with_budget(request, least + 20 * kLayer).backward, Entry::all_gather), 0);
}

TEST(Sharding, OffloadsOnlyWhatDoesNotFit) {
  Request request = stack(2, 12);
  int64_t needed = plan(request).peak_bytes;
  request.offload = true;
  EXPECT_EQ(count(with_budget(request, needed).forward, Entry::offload), 0);
  EXPECT_EQ(count(with_budget(request, needed - kLayer / 2).forward, Entry::offload), 2);
}

TEST(Sharding, TheOverlappedPeakIsWhatOverlapNeeds) {
  Request request = stack(3, 12);
  int64_t needed = overlapped_peak(request);
  EXPECT_GT(needed, least_peak(request));
  EXPECT_EQ(with_budget(request, needed).peak_bytes, plan(request).peak_bytes);
  EXPECT_NE(with_budget(request, needed - 1).backward, plan(request).backward);
}

TEST(Sharding, MergesSmallLayers) {
  Request request = stack(3, 64);
  for (Unit& unit : request.units) unit.bytes = unit.gradient_bytes = 1 << 20;
  EXPECT_EQ(plan(request).buckets.size(), 8U);
}

/// Fails unless each bucket's entries come in an order that the runtime can follow.
void expect_sound(const Request& request, const Schedule& schedule) {
  for (int k = 0; k < std::ssize(schedule.buckets); ++k) {
    auto own = [&](const std::vector<Entry>& entries, Entry::Kind first, Entry::Kind last) {
      std::string initials;
      for (Entry entry : entries) {
        if (entry.bucket == k && entry.kind >= first && entry.kind <= last)
          initials += name_of(entry.kind)[0];
      }
      return initials;
    };
    auto weights = [&](const auto& entries) {
      return own(entries, Entry::all_gather, Entry::release);
    };
    std::string step = weights(schedule.forward) + '|' + weights(schedule.backward);
    std::set<std::string> allowed{"gur|gur", "gu|ur", "gur|"};
    EXPECT_TRUE(request.zero_stage == 3 ? allowed.contains(step) : step == "gu|") << step;
    EXPECT_EQ(weights(schedule.repeat), request.zero_stage == 3 ? "gur" : "");

    bool trains = std::ranges::any_of(
        schedule.buckets[k], [&](int unit) { return request.units[unit].gradient_bytes > 0; });
    EXPECT_EQ(own(schedule.backward, Entry::reduce_scatter, Entry::wait_reduce_scatter),
              trains ? "rs" : "");
    std::string trip = own(schedule.forward, Entry::offload, Entry::reload) +
                       own(schedule.backward, Entry::offload, Entry::reload);
    EXPECT_TRUE(trip.empty() || trip == "evr") << trip;
  }
}

TEST(Sharding, RandomModelsGetSoundSchedulesWithinAnyBudgetFromTheLeast) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    Request request = stack(1 + below(3), 1 + below(9), below(4) * kLayer);
    request.offload = below(2) == 0;
    for (Stop& stop : request.backward.stops) {
      if (below(5) == 0) stop.needed.clear();
    }
    if (below(4) == 0) request.forward = request.backward = {};
    request.units.resize(request.units.size() + below(3), {kLayer, kLayer, kLayer / 4});
    for (Unit& unit : request.units) {
      unit.bytes >>= below(12);
      unit.kind = below(2);
      unit.ranks = unit.kind == 0 ? 8 : 2;
      unit.is_layer = below(4) > 0;
      if (below(4) == 0) unit.gradient_bytes = unit.state_bytes = 0;
    }
    expect_sound(request, plan(request));
    int64_t least = with_budget(request, 0).peak_bytes;
    EXPECT_EQ(least_peak(request), least);
    EXPECT_EQ(with_budget(request, least - 1).peak_bytes, least);
    for (int64_t budget : {least, least + below(8) * kLayer / 3, 2 * least}) {
      Schedule schedule = with_budget(request, budget);
      EXPECT_LE(schedule.peak_bytes, budget);
      expect_sound(request, schedule);
    }
  }
}

} // namespace
} // namespace hotpass::sharding
