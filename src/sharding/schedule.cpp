#include "sharding/schedule.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "sharding/buckets.h"

namespace hotpass::sharding {
namespace {

constexpr size_t kFurthestAhead = 3;

/// What is decided for one bucket.
struct Choice {
  size_t ahead[2] = {0, 0};      ///< How many uses early each pass starts its all-gather.
  bool is_kept = false;          ///< From forward to backward.
  std::optional<Span> offloaded; ///< When its optimizer state is on the host alone.
};

/// An entry and when it is due. At one tick, memory is given back before more is taken.
struct Event {
  enum Turn : uint8_t { leaving, reducing, arriving };
  Tick tick;
  Turn turn;
  Entry entry;
};

class Planner {
public:
  Planner(const Request& request, Timeline timeline)
      : request_(request), timeline_(std::move(timeline)), choices_(timeline_.buckets.size()) {
    for (int k : indices()) {
      if (request_.zero_stage < 3 || is_used_across_turn(k)) choices_[k].is_kept = true;
    }
  }

  /// The least budget for the choices so far.
  int64_t least() const { return peak(request_.offload); }

  /// Overlap is worth more than the copies of whatever it pushes out to the host.
  void overlap() {
    attempt(in_flight_, size_t{1}, request_.offload);
    prefetch(1, request_.offload);
  }

  Schedule run() {
    if (fits(request_.offload)) overlap();
    if (request_.budget && request_.offload) offload_states(*request_.budget);
    if (request_.budget && fits(false)) {
      for (int k : std::views::reverse(indices())) {
        if (bucket(k).backward) attempt(choices_[k].is_kept, true, false);
      }
      attempt(in_flight_, in_flight_ + 1, false);
      for (size_t ahead = 2; ahead <= kFurthestAhead; ++ahead) prefetch(ahead, false);
    }
    return schedule();
  }

private:
  const Bucket& bucket(int k) const { return timeline_.buckets[k]; }
  std::ranges::iota_view<int, int> indices() const {
    return {0, static_cast<int>(choices_.size())};
  }
  Tick last_tick() const { return timeline_.bytes.size() - 1; }

  /// Whether no other bucket is first needed between this one's forward and its backward.
  bool is_used_across_turn(int k) const {
    const auto& again = bucket(k).backward;
    auto is_between = [&](Tick tick) {
      return tick >= bucket(k).forward.end && tick < again->begin;
    };
    return again && std::ranges::none_of(timeline_.buckets, [&](const Bucket& other) {
             return is_between(other.forward.begin) ||
                    (other.backward && is_between(other.backward->begin));
           });
  }

  // --- Choosing ---

  bool fits(bool all_offloaded) const {
    return !request_.budget || peak(all_offloaded) <= *request_.budget;
  }

  template <class T> void attempt(T& choice, T value, bool all_offloaded) {
    std::swap(choice, value);
    if (!fits(all_offloaded)) choice = value;
  }

  /// No all-gather overtakes one that is needed before it.
  void prefetch(size_t ahead, bool all_offloaded) {
    auto along = [&](auto order, int pass) {
      size_t furthest = ahead;
      for (int k : order) {
        if (pass == 1 && !bucket(k).backward) continue;
        size_t& own = choices_[k].ahead[pass];
        if (pass == 1 && choices_[k].is_kept) {
          ++furthest;
        } else {
          if (ahead <= furthest) attempt(own, ahead, all_offloaded);
          furthest = own + 1;
        }
      }
    };
    along(indices(), 0);
    along(std::views::reverse(indices()), 1);
  }

  /// Offloads one bucket's state after another, each for the span in which the step is over budget.
  void offload_states(int64_t budget) {
    for (int k : indices()) {
      std::vector<int64_t> bytes = load(false);
      auto is_over = [&](int64_t held) { return held > budget; };
      auto first = std::ranges::find_if(bytes, is_over);
      if (first == bytes.end()) return;
      if (bucket(k).total.state_bytes == 0) continue;
      // Entries run at stops, so the span grows to the nearest ones.
      auto begin = static_cast<Tick>(first - bytes.begin());
      auto end =
          static_cast<Tick>(bytes.rend() - std::find_if(bytes.rbegin(), bytes.rend(), is_over));
      Span offloaded{0, last_tick() + 1};
      for (const Bucket& other : timeline_.buckets) {
        if (other.forward.begin <= begin)
          offloaded.begin = std::max(offloaded.begin, other.forward.begin);
        if (other.ready >= std::max(end, timeline_.turn))
          offloaded.end = std::min(offloaded.end, other.ready);
      }
      choices_[k].offloaded = offloaded;
    }
  }

  // --- What the choices come to ---

  /// Adds the uses of one pass in their order, each after the all-gathers that start there.
  void add_all_gathers(std::vector<Event>& events, std::vector<std::pair<Span, int>> uses, int pass,
                       bool keeps) const {
    std::ranges::stable_sort(uses, {}, [](const auto& use) { return use.first.begin; });
    for (size_t now = 0; now < uses.size(); ++now) {
      auto [span, k] = uses[now];
      Tick start = now > 0 ? span.begin : pass * timeline_.turn;
      for (size_t later = now; later < std::min(uses.size(), now + kFurthestAhead + 1); ++later) {
        int other = uses[later].second;
        bool is_there = pass == 1 && keeps && choices_[other].is_kept;
        if (!is_there && later - std::min(later, choices_[other].ahead[pass]) == now)
          events.push_back({start, Event::arriving, {Entry::all_gather, other}});
      }
      events.push_back({span.begin, Event::arriving, {Entry::wait_all_gather, k}});
      if (pass == 1 || !choices_[k].is_kept)
        events.push_back({span.end, Event::leaving, {Entry::release, k}});
    }
  }

  static std::vector<Event> in_order(std::vector<Event> events) {
    std::ranges::stable_sort(events, {}, [](const Event& e) { return std::pair(e.tick, e.turn); });
    return events;
  }

  std::vector<Event> forward() const {
    std::vector<Event> events;
    std::vector<std::pair<Span, int>> uses;
    for (int k : indices()) {
      uses.emplace_back(bucket(k).forward, k);
      if (const auto& offloaded = choices_[k].offloaded) {
        events.push_back({0, Event::leaving, {Entry::offload, k}});
        events.push_back({offloaded->begin, Event::reducing, {Entry::wait_offload, k}});
      }
    }
    add_all_gathers(events, uses, 0, true);
    return in_order(std::move(events));
  }

  std::vector<Event> backward(bool is_repeat) const {
    std::vector<Event> events;
    std::vector<std::pair<Span, int>> uses;
    std::vector<int> trained;
    Tick spare = last_tick();
    for (int k : std::views::reverse(indices())) {
      if (bucket(k).total.gradient_bytes > 0) trained.push_back(k);
      if (request_.zero_stage < 3) continue;
      if (const auto& span = bucket(k).backward) {
        uses.emplace_back(*span, k);
      } else if (is_repeat) {
        ++spare;
        uses.emplace_back(Span{spare, spare + 1}, k);
      }
    }
    add_all_gathers(events, uses, 1, !is_repeat);

    std::ranges::stable_sort(trained, {}, [&](int k) { return bucket(k).ready; });
    for (size_t now = 0; now < trained.size() + in_flight_; ++now) {
      bool is_over = now >= trained.size();
      Tick tick = is_over ? spare + 1 : bucket(trained[now]).ready;
      if (!is_over)
        events.push_back({tick, Event::reducing, {Entry::reduce_scatter, trained[now]}});
      if (now >= in_flight_)
        events.push_back(
            {tick, Event::reducing, {Entry::wait_reduce_scatter, trained[now - in_flight_]}});
    }
    for (int k : indices()) {
      if (const auto& offloaded = choices_[k].offloaded)
        events.push_back({offloaded->end, Event::reducing, {Entry::reload, k}});
    }
    return in_order(std::move(events));
  }

  /// What is held between steps. Shards of the gradients are in it, since they may accumulate.
  int64_t resident() const {
    int64_t bytes = request_.fixed_bytes;
    for (const Unit& unit : request_.units) {
      bytes += unit.state_bytes + unit.gradient_bytes / unit.ranks;
      if (request_.zero_stage < 3) bytes += unit.bytes;
      if (request_.zero_stage == 1) bytes += unit.gradient_bytes;
    }
    return bytes;
  }

  /// The bytes held at each tick. What an entry frees still counts at its own tick, unless that
  /// comes before anything else there.
  std::vector<int64_t> load(bool all_offloaded) const {
    std::vector<int64_t> changes(timeline_.bytes.size() + 2);
    changes[0] = resident();
    for (const auto& events : {forward(), backward(false)}) {
      for (auto [tick, turn, entry] : events) {
        const Bucket& b = bucket(entry.bucket);
        int64_t gathered = request_.zero_stage == 3 ? b.total.bytes : 0;
        int64_t reducing = b.total.gradient_bytes * request_.reduce_copies +
                           b.total.gradient_bytes / b.total.ranks;
        auto change = [&](int64_t now, int64_t afterwards) {
          changes[tick] += now;
          changes[std::min(tick + 1, changes.size() - 1)] += afterwards;
        };
        bool is_there = tick >= timeline_.turn && choices_[entry.bucket].is_kept;
        switch (entry.kind) {
        case Entry::all_gather: change(b.total.bytes, 0); break;
        case Entry::wait_all_gather:
          is_there ? change(0, 0) : change(gathered, -b.total.bytes);
          break;
        case Entry::release: change(-gathered, 0); break;
        case Entry::reduce_scatter:
          b.counted_bytes > 0 ? change(reducing, -b.counted_bytes)
                              : change(reducing + b.total.bytes, -b.total.bytes);
          break;
        case Entry::wait_reduce_scatter: change(0, -reducing); break;
        case Entry::wait_offload: change(-b.total.state_bytes, 0); break;
        case Entry::reload: change(b.total.state_bytes, 0); break;
        case Entry::offload: break;
        }
      }
    }
    for (const Unit& unit : request_.units) changes[0] -= all_offloaded ? unit.state_bytes : 0;
    std::partial_sum(changes.begin(), changes.end(), changes.begin());
    changes.resize(timeline_.bytes.size());
    std::ranges::transform(changes, timeline_.bytes, changes.begin(), std::plus());
    return changes;
  }

  /// The optimizer's step needs all its state, and one more buffer for each shard that it updates.
  int64_t peak(bool all_offloaded) const {
    int64_t stepping = resident();
    for (const Unit& unit : request_.units) stepping += unit.gradient_bytes / unit.ranks;
    return std::max(stepping, std::ranges::max(load(all_offloaded)));
  }

  Schedule schedule() const {
    auto entries = [](const std::vector<Event>& events) {
      std::vector<Entry> result;
      result.reserve(events.size());
      for (const Event& event : events) result.push_back(event.entry);
      return result;
    };
    Schedule result{.forward = entries(forward()),
                    .backward = entries(backward(false)),
                    .repeat = entries(backward(true)),
                    .resident_bytes = resident(),
                    .bytes = load(false),
                    .peak_bytes = peak(false)};
    for (const Bucket& b : timeline_.buckets) result.buckets.push_back(b.units);
    return result;
  }

  const Request& request_;
  Timeline timeline_;
  std::vector<Choice> choices_;
  size_t in_flight_ = 0; ///< How many reduce-scatters may be under way during compute.
};

} // namespace

Schedule plan(const Request& request) {
  HOTPASS_CHECK(request.zero_stage >= 1 && request.zero_stage <= 3, "there is no ZeRO stage ",
                request.zero_stage);
  for (const Unit& unit : request.units)
    HOTPASS_CHECK(unit.ranks > 0, "a unit must be on at least one rank");
  Timeline timeline = make_timeline(request);
  Planner merged(request, merge_small(timeline));
  if (!request.budget || merged.least() <= *request.budget) return merged.run();
  Planner separate(request, std::move(timeline));
  return (separate.least() < merged.least() ? separate : merged).run();
}

int64_t overlapped_peak(Request request) {
  request.budget.reset();
  Planner planner(request, merge_small(make_timeline(request)));
  planner.overlap();
  return planner.least();
}

int64_t least_peak(const Request& request) {
  Timeline timeline = make_timeline(request);
  return std::min(Planner(request, merge_small(timeline)).least(),
                  Planner(request, timeline).least());
}

std::string_view name_of(Entry::Kind kind) {
  constexpr std::string_view kNames[] = {"gather", "use",   "release", "reduce",
                                         "settle", "evict", "vacate",  "restore"};
  return kNames[kind];
}

} // namespace hotpass::sharding
