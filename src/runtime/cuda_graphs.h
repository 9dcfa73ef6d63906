#pragma once

#include <mutex>

#include "cuda/libraries/cublaslt.h"
#include "runtime/captured_graph.h"

namespace hotpass::runtime {

class Runner;

/// Launching a graph costs the host about as much as launching two kernels does.
constexpr size_t kFewestGraphActions = 4;

/// Queues actions whose buffers all have their memory: one by one at first, and as CUDA graphs once
/// the same work has come a few times.
///
/// A graph owns no memory. It is used only at the sizes that it was captured with, and only if the
/// operands of its library calls are where they were. Those of our own kernels may have moved, and
/// the kernels then get new arguments before the replay.
///
/// An action runs between two graphs if it needs torch or Python, or is a library call whose
/// operands keep moving.
class SegmentReplayer {
public:
  /// Null if no graph could hold any of the actions.
  static std::unique_ptr<SegmentReplayer> make(Runner& runner, size_t begin, size_t end);
  SegmentReplayer(Runner& runner, std::span<const Action> actions, Device device);
  ~SegmentReplayer() { forget_variants(); }
  SegmentReplayer(const SegmentReplayer&) = delete;
  SegmentReplayer& operator=(const SegmentReplayer&) = delete;

  /// Gives how many of the actions were queued as parts of graphs.
  size_t run(Frame& frame);

private:
  /// What has been learned about one action.
  struct Habits {
    bool calls_library = false; ///< Its addresses cannot be changed in a graph.
    bool needs_host = false;
    bool keeps_moving = false;
    int moves = 0; ///< Since a graph was last used.
  };
  /// Neighbouring actions, which run one by one if there is no graph.
  struct Piece {
    size_t begin, end;
    std::unique_ptr<CapturedGraph> graph;
  };
  /// The graphs for one set of sizes and addresses.
  struct Variant {
    Bindings bindings;
    std::vector<Piece> pieces;
    int64_t size = 0; ///< How many actions its graphs hold.
    uint64_t last_run = 0;
  };

  bool may_join(size_t action) const;
  bool matches(const Variant& variant, const Bindings& now) const;
  /// Counts a run that has found no graph, and gives whether to capture one after it.
  bool is_due(const Bindings& now);
  void note_moves(const Bindings& now);
  bool make_room();
  void forget_variants();
  void perform(Frame& frame, size_t begin, size_t end, cuda::Tuning tuning);
  void add_variant(Frame& frame, const Bindings& now);
  std::unique_ptr<CapturedGraph> capture(Frame& frame, size_t begin, size_t end);
  size_t replay(Frame& frame, Variant& variant, const Bindings& now);

  Runner& runner_;
  std::span<const Action> actions_;
  Device device_;
  BindingReader reader_;
  std::mutex mutex_;
  std::vector<Habits> habits_;
  std::vector<Variant> variants_;
  std::map<uint64_t, int> sightings_; ///< By a hash of all that a graph would depend on.
  Bindings missed_;                   ///< Of the last run that found no graph.
  size_t scratch_bytes_ = 0;
  uint64_t runs_ = 0;
  int misses_ = 0, failures_ = 0;
};

} // namespace hotpass::runtime
