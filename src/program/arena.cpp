#include "program/arena.h"

#include <algorithm>
#include <numeric>

#include "support/integers.h"

namespace hotpass {
namespace {

constexpr int64_t kPlaceAlignment = 256;
/// No device has more, and sums of such sizes cannot overflow.
constexpr int64_t kMostDemandBytes = int64_t{1} << 46;
constexpr size_t kFirstSegmentActions = 16;
/// A segment has at most this many actions for each one before it.
constexpr size_t kSegmentGrowth = 3;
/// Values that are saved at about the same time are freed at about the same time. So a saved value
/// fills a gap only in one of the last few pages.
constexpr int kOpenKeptPages = 4;
/// A large buffer takes over an idle page only if it leaves at most this part of it unused.
constexpr int64_t kSparePart = 8;
/// Below the peak, a segment may leave this part of the difference idle. With more, what it asks
/// for often fits none of the blocks that torch has, which adds 5% to what ResNet-50 reserves.
constexpr int64_t kPartOfHeadroom = 4;
constexpr int64_t kLeastReservedBytes = int64_t{128} << 20;
/// A buffer is huge if this many like it would be more than the peak.
constexpr int64_t kMostOfItsSize = 16;
/// Kept pages grow for gradients that come to this part of the kept bytes, and to at most as much.
constexpr int64_t kPartOfKept = 16;
/// A smaller part of such a page stays out of it, and fills one of torch's gaps instead.
constexpr int64_t kPartOfLargePage = 8;

class ArenaPlanner {
public:
  ArenaPlanner(std::vector<Demand> demands, const ArenaRules& rules)
      : demands_(std::move(demands)), rules_(rules), places_(demands_.size()) {}

  ArenaPlan run() {
    measure();
    if (rules_.reserves) reserve();
    large_page_bytes_ = choose_large_page();
    const std::vector<size_t> births = in_order_of(&Demand::begin);
    const std::vector<size_t> deaths = in_order_of(&Demand::end);
    auto birth = births.begin();
    auto death = deaths.begin();
    for (size_t now = rules_.begin; now < rules_.end; ++now) {
      size_t first_placement = plan_.placements.size();
      for (; birth != births.end() && demands_[*birth].begin <= now; ++birth) place(*birth);
      if (starts_segment(now)) {
        plan_.segments.push_back({now, now, first_placement, 0});
        return_idle_memory();
      }
      ArenaPlan::Segment& segment = plan_.segments.back();
      segment.end = now + 1;
      segment.placement_count = plan_.placements.size() - segment.first_placement;
      for (; death != deaths.end() && demands_[*death].end <= now + 1; ++death) release(*death);
    }
    finish();
    return std::move(plan_);
  }

private:
  struct Hole {
    int page;
    int64_t offset, bytes;
  };
  struct PageUse {
    bool is_shared;
    int buffers = 0;
  };

  void measure() {
    needed_.resize(rules_.end - rules_.begin + 1);
    for (Demand& demand : demands_) {
      demand.bytes = std::clamp<int64_t>(demand.bytes, 1, kMostDemandBytes);
      demand.begin = std::max(demand.begin, rules_.begin);
      needed_[demand.begin - rules_.begin] += demand.bytes;
      needed_[std::min(demand.end, rules_.end) - rules_.begin] -= demand.bytes;
    }
    std::partial_sum(needed_.begin(), needed_.end(), needed_.begin());
    peak_ = std::ranges::max(needed_);
  }

  /// Moves the start of each huge result to the beginning, unless that would raise the peak.
  /// Backward needs room for the result's gradient too, so a forward that has one may rise by half.
  void reserve() {
    std::vector<Demand*> huge;
    for (Demand& demand : demands_) {
      if (demand.kind != Demand::given && demand.end == Demand::kNever && demand.device.is_cuda() &&
          demand.bytes >= std::max(kLeastReservedBytes, peak_ / kMostOfItsSize)) {
        huge.push_back(&demand);
      }
    }
    std::ranges::stable_sort(huge, std::greater(), &Demand::bytes);
    for (Demand* demand : huge) {
      std::span before = std::span(needed_).first(demand->begin - rules_.begin);
      const int64_t limit = peak_ + (rules_.gradients.empty() ? 0 : demand->bytes / 2);
      if (before.empty() || std::ranges::max(before) + demand->bytes > limit) continue;
      for (int64_t& bytes : before) bytes += demand->bytes;
      demand->begin = rules_.begin;
    }
  }

  /// Torch splits a freed block for smaller requests, but never joins two. So where many gradients
  /// are larger than the blocks that kept buffers would leave, as with large weights and small
  /// images, those share pages of a gradient's size. Gives 0 if they need not.
  int64_t choose_large_page() const {
    std::vector<int64_t> kept;
    for (const Demand& demand : demands_) {
      if (demand.kind == Demand::kept && demand.device.is_cuda()) kept.push_back(demand.bytes);
    }
    const int64_t part = std::reduce(kept.begin(), kept.end()) / kPartOfKept;
    std::vector<int64_t> gradients(rules_.gradients.begin(), rules_.gradients.end());
    std::erase_if(gradients,
                  [&](int64_t bytes) { return bytes <= rules_.page_bytes || bytes > part; });
    std::ranges::sort(gradients, std::greater());
    std::ranges::sort(kept, std::greater());
    int64_t shortfall = 0; // Of the blocks that are large enough, for the gradients so far.
    auto block = kept.begin();
    for (int64_t bytes : gradients) {
      for (; block != kept.end() && *block >= bytes; ++block) shortfall -= *block;
      if ((shortfall += bytes) > part) return gradients.front();
    }
    return 0;
  }

  std::vector<size_t> in_order_of(size_t Demand::* time) const {
    std::vector<size_t> order(demands_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](size_t k) { return demands_[k].*time; });
    return order;
  }

  bool starts_segment(size_t now) const {
    if (plan_.segments.empty() || !rules_.has_long_segments) return true;
    size_t begin = plan_.segments.back().begin;
    // What a training forward holds idle comes on top of the whole step's peak.
    const int64_t excess = allowed_excess(rules_.gradients.empty() ? peak_ : peak_ / 2);
    return now - begin >= std::max(kFirstSegmentActions, kSegmentGrowth * begin) ||
           idle_bytes_ > excess + (peak_ - needed_[now - rules_.begin]) / kPartOfHeadroom ||
           std::ranges::binary_search(rules_.cuts, now);
  }

  void return_idle_memory() {
    std::erase_if(holes_, [&](const Hole& hole) { return uses_[hole.page].buffers == 0; });
    idle_pages_.clear();
    idle_bytes_ = 0;
  }

  void place(size_t index) {
    const Demand& demand = demands_[index];
    if (demand.kind == Demand::given) return;
    Hole& place = places_[index] = find_room(demand);
    plan_.placements.push_back({index, place.page, place.offset});
    if (place.page < 0) return;
    int64_t& extent = plan_.pages[place.page].bytes;
    if (uses_[place.page].buffers++ == 0) idle_bytes_ -= extent;
    extent = std::max(extent, place.offset + place.bytes);
  }

  Hole find_room(const Demand& demand) {
    if (demand.kind == Demand::tensor) return {-1, 0, 0};
    const bool is_kept = demand.kind == Demand::kept;
    if (2 * demand.bytes <= rules_.page_bytes)
      return share_page(demand, is_kept ? kept_holes_ : holes_, rules_.page_bytes);
    if (is_kept && 2 * demand.bytes <= large_page_bytes_ &&
        kPartOfLargePage * demand.bytes >= large_page_bytes_)
      return share_page(demand, large_holes_, large_page_bytes_);
    return whole_page(demand);
  }

  int add_page(Device device, bool is_shared) {
    plan_.pages.push_back({device});
    uses_.push_back({is_shared});
    return static_cast<int>(uses_.size()) - 1;
  }

  /// Takes the smallest hole that is large enough.
  Hole share_page(const Demand& demand, std::vector<Hole>& holes, int64_t page_bytes) {
    const int64_t bytes = divide_up(demand.bytes, kPlaceAlignment) * kPlaceAlignment;
    auto best = holes.end();
    for (auto hole = holes.begin(); hole != holes.end(); ++hole) {
      if (hole->bytes >= bytes && (best == holes.end() || hole->bytes < best->bytes) &&
          plan_.pages[hole->page].device == demand.device) {
        best = hole;
      }
    }
    if (best == holes.end()) {
      if (demand.kind == Demand::kept && std::ssize(holes) == kOpenKeptPages)
        holes.erase(holes.begin());
      best = holes.insert(holes.end(), {add_page(demand.device, true), 0, page_bytes});
    }
    Hole place{best->page, best->offset, bytes};
    best->offset += bytes;
    best->bytes -= bytes;
    if (best->bytes == 0 && demand.kind != Demand::kept) holes.erase(best);
    return place;
  }

  Hole whole_page(const Demand& demand) {
    auto best = idle_pages_.end();
    for (auto idle = idle_pages_.begin(); idle != idle_pages_.end(); ++idle) {
      auto [device, bytes] = plan_.pages[*idle];
      // What outlives the run would hold the rest of the page for long.
      int64_t spare = demand.kind == Demand::kept ? 0 : bytes / kSparePart;
      if (device == demand.device && bytes >= demand.bytes && bytes - demand.bytes <= spare &&
          (best == idle_pages_.end() || bytes <= plan_.pages[*best].bytes)) {
        best = idle;
      }
    }
    if (best == idle_pages_.end()) return {add_page(demand.device, false), 0, demand.bytes};
    Hole place{*best, 0, demand.bytes};
    idle_pages_.erase(best);
    return place;
  }

  void release(size_t index) {
    const Demand& demand = demands_[index];
    if (demand.kind == Demand::given || demand.kind == Demand::tensor) {
      idle_bytes_ += demand.bytes;
      return;
    }
    const Hole& place = places_[index];
    PageUse& use = uses_[place.page];
    if (--use.buffers == 0) idle_bytes_ += plan_.pages[place.page].bytes;
    if (use.is_shared) {
      open_hole(place);
    } else if (rules_.has_long_segments) {
      idle_pages_.push_back(place.page);
    }
  }

  /// The holes stay in order of page and offset, and neighbours are merged.
  void open_hole(const Hole& freed) {
    auto position = [](const Hole& hole) { return std::pair(hole.page, hole.offset); };
    auto merges = [](Hole& low, const Hole& high) {
      if (low.page != high.page || low.offset + low.bytes != high.offset) return false;
      low.bytes += high.bytes;
      return true;
    };
    auto hole =
        holes_.insert(std::ranges::lower_bound(holes_, position(freed), {}, position), freed);
    if (hole + 1 != holes_.end() && merges(hole[0], hole[1])) holes_.erase(hole + 1);
    if (hole != holes_.begin() && merges(hole[-1], hole[0])) holes_.erase(hole);
  }

  void finish() {
    for (ArenaPlan::Page& page : plan_.pages) {
      if (page.device.is_cuda()) page.bytes = std::max(page.bytes, rules_.least_page_bytes);
    }
    auto bytes_of = [&](const ArenaPlan::Placement& placement) {
      return placement.page < 0 ? demands_[placement.demand].bytes
                                : plan_.pages[placement.page].bytes;
    };
    for (const ArenaPlan::Segment& segment : plan_.segments) {
      if (segment.placement_count < 2) continue;
      std::ranges::stable_sort(
          std::span(plan_.placements).subspan(segment.first_placement, segment.placement_count),
          std::greater(), bytes_of);
    }
  }

  std::vector<Demand> demands_;
  const ArenaRules& rules_;
  ArenaPlan plan_;
  std::vector<int64_t> needed_; ///< During each action.
  int64_t peak_ = 0;
  int64_t large_page_bytes_ = 0;
  std::vector<Hole> places_;  ///< For each demand, the room that it has taken.
  std::vector<PageUse> uses_; ///< For each page.
  std::vector<Hole> holes_, kept_holes_, large_holes_;
  std::vector<int> idle_pages_; ///< Those that are not shared, the latest last.
  int64_t idle_bytes_ = 0;      ///< What the end of the segment would give back.
};

} // namespace

int64_t allowed_excess(int64_t peak) {
  constexpr int64_t kPartOfPeak = 256, kLeastExcess = 16 << 20;
  return std::max(peak / kPartOfPeak, kLeastExcess);
}

ArenaPlan plan_arena(std::vector<Demand> demands, const ArenaRules& rules) {
  return ArenaPlanner(std::move(demands), rules).run();
}

} // namespace hotpass
