#pragma once

#include <span>

#include "ir/type.h"

/// The arena: where each buffer lies during one run, at that run's sizes.
///
/// The arena is a list of pages, which a run borrows from torch's allocator. One allocation would
/// not do, because backward must give back what forward saved while it allocates gradients. Small
/// buffers share pages of one size, so a longer batch takes more pages and not larger ones. A large
/// buffer has a page to itself.
///
/// Time is cut into segments. A run allocates only at the start of a segment and frees only at its
/// end, so all addresses in between are known before the first kernel is launched.
namespace hotpass {

/// One buffer's need for memory. Time counts a program's actions.
struct Demand {
  enum Kind : uint8_t {
    temporary, ///< Its place in the arena may go to another buffer after `end`.
    kept,      ///< It stays in the arena until backward has used it.
    tensor,    ///< Torch must see it, so it is an allocation of its own.
    given,     ///< Something else allocates it, and the run frees it.
  };
  static constexpr size_t kNever = SIZE_MAX;

  Kind kind;
  Device device;
  int64_t bytes = 0;
  size_t begin = 0;
  size_t end = kNever; ///< The first action that no longer needs it.
};

struct ArenaRules {
  size_t begin = 0, end = 0;    ///< The actions to plan for.
  std::vector<size_t> cuts;     ///< A segment must start at each of these. They are in order.
  int64_t page_bytes = 0;       ///< Of a page that is shared. With 0, none is.
  int64_t least_page_bytes = 0; ///< A smaller page on a GPU is padded.
  /// If not, each action is a segment, and no memory is held for longer than it is needed.
  bool has_long_segments = true;
  /// Whether huge results on a GPU, such as logits, are allocated first. Otherwise a small buffer
  /// may be cut from the block that the last step has left for one, and torch must get another.
  bool reserves = false;
  /// The bytes of each gradient that backward will allocate while it frees the kept buffers.
  std::span<const int64_t> gradients;
};

struct ArenaPlan {
  struct Page {
    Device device;
    int64_t bytes = 0;
  };
  struct Placement {
    size_t demand;
    int page = -1; ///< None for a tensor.
    int64_t offset = 0;
  };
  struct Segment {
    size_t begin, end;
    size_t first_placement, placement_count;
  };

  /// A page is borrowed when a buffer is placed in it, and returned when none is left in it.
  std::vector<Page> pages;
  std::vector<Segment> segments;
  std::vector<Placement> placements;

  /// What to allocate before a segment, the largest first.
  std::span<const Placement> placements_of(const Segment& segment) const {
    return std::span(placements).subspan(segment.first_placement, segment.placement_count);
  }
};

/// The unused memory that a segment may hold beyond `peak`, the most that the demands need at once.
int64_t allowed_excess(int64_t peak);

/// Makes the segments long, but ends each before it holds much memory that is no longer in use. The
/// first few are short, so that the device has work while the host prepares the rest.
ArenaPlan plan_arena(std::vector<Demand> demands, const ArenaRules& rules);

} // namespace hotpass
