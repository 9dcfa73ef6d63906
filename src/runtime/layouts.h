#pragma once

#include <atomic>
#include <mutex>

#include "runtime/cuda_graphs.h"

namespace hotpass::runtime {

/// One phase at one set of sizes: the plan of its arena, and the CUDA graphs over that.
class Layout {
public:
  explicit Layout(ArenaPlan plan) : plan_(std::move(plan)) {}

  const ArenaPlan& plan() const { return plan_; }
  /// For actions of one segment. Null if no graph could hold them, or the sizes are new.
  SegmentReplayer* replayer(Runner& runner, size_t begin, size_t end);

private:
  friend class LayoutCache;

  ArenaPlan plan_;
  std::atomic<bool> has_recurred_ = false;
  std::mutex mutex_;
  std::map<std::pair<size_t, size_t>, std::unique_ptr<SegmentReplayer>> replayers_;
};

/// The layouts that a program has used lately. Several threads may ask at once.
class LayoutCache {
public:
  LayoutCache(const Program& program, std::span<const Phase> phases)
      : program_(program), phases_(phases), entries_(phases.size()) {}

  std::shared_ptr<Layout> find(size_t phase, std::span<const int64_t> sizes, const RunStyle& style);

private:
  struct Entry {
    std::vector<int64_t> sizes;
    RunStyle style;
    std::shared_ptr<Layout> layout;
    uint64_t last_run = 0, runs = 0;
  };
  struct Entries {
    std::vector<Entry> list;
    uint64_t runs = 0;
  };

  const Program& program_;
  std::span<const Phase> phases_;
  std::mutex mutex_;
  std::vector<Entries> entries_; ///< For each phase.
};

} // namespace hotpass::runtime
