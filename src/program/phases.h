#pragma once

#include "program/arena.h"
#include "program/program.h"

namespace hotpass {

/// Torch keeps anything smaller in a pool where batches and losses come and go, and so move it.
constexpr int64_t kSteadyPageBytes = (1 << 20) + 512;

/// Actions whose memory is planned together, once their sizes are known. Most programs are one
/// phase. Work that is sized by data, such as the rows whose label counts, is set apart, so that
/// the rest keeps its plan and its CUDA graphs when that size changes.
struct Phase {
  /// A `Demand` at any sizes.
  struct Member {
    const View* view;
    const Allocation* allocation; ///< Null if the phase only frees the buffer.
    size_t begin, end;
  };

  size_t begin = 0, end = 0;
  std::vector<Member> members;
  std::vector<SizeSlot> sizes; ///< All that the phase's allocations depend on.
  std::vector<size_t> cuts;    ///< Around each call that allocates its own results.
};

/// In order. They point into `program`.
std::vector<Phase> find_phases(const Program& program);

/// What a plan depends on besides sizes.
struct RunStyle {
  bool keeps = false; ///< Whether saved values stay in the arena: see `plan_keeping`.
  /// Whether many runs are waiting for their backwards. Padding their pages would then add up.
  bool is_one_of_many = false;
  std::vector<size_t> pauses; ///< The actions before which the caller takes results.
  bool operator==(const RunStyle&) const = default;
};

/// A placement's demand is a position in `phase.members`.
ArenaPlan plan_phase(const Program& program, const Phase& phase, std::span<const int64_t> sizes,
                     const RunStyle& style);

/// A sanitizer only knows the bounds of whole allocations, and is run with torch's cache off.
bool may_share_allocations();

/// From the view's first element to the end of its last.
int64_t span_bytes(const View& view, std::span<const int64_t> sizes);

} // namespace hotpass
