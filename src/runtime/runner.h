#pragma once

#include <atomic>
#include <mutex>
#include <unordered_set>

#include "runtime/async_scalar.h"
#include "runtime/launches.h"
#include "runtime/layouts.h"
#include "runtime/libtorch/dispatcher.h"
#include "runtime/stopwatch.h"

namespace hotpass::runtime {

class LoopRunner;

/// A program with its code loaded. Several threads may run it at once.
class Runner {
public:
  Runner(Program program, std::shared_ptr<Host> host);

  /// Takes one item for each of the graph's parameters, and gives one for each of its results.
  std::vector<Item> run(std::vector<Item> inputs);

  const Program& program() const { return program_; }
  uint64_t runs() const { return runs_; }
  /// How many actions have been queued as parts of CUDA graphs.
  uint64_t replayed() const { return replayed_; }
  /// The positions of the inputs that the speculative prefix reads, or that give a size.
  std::span<const int> speculative_inputs() const { return speculative_inputs_; }
  /// How many speculative runs have been confirmed.
  uint64_t speculated() const { return speculated_; }
  /// Null if no run has been timed to its end.
  std::shared_ptr<const Stopwatch> latest_timed_run() const;

  /// One run, which may pause between actions, and go on in another thread.
  class Run {
  public:
    /// The inputs at the positions in `late` need no memory until an action reads them.
    /// If `style` keeps them, the results that `Keeping` names may be bare: only backward can take
    /// them. A pause that it does not list is right too, but may hold more memory.
    Run(Runner& runner, std::vector<Item> inputs, RunStyle style = {},
        std::span<const int> late = {});

    /// Runs the program's `SpeculativePrefix`, for which only `speculative_inputs` are needed. Null
    /// if these inputs, or this moment, do not allow that.
    static std::unique_ptr<Run> speculate(Runner& runner, std::vector<Item> inputs, RunStyle style);
    /// Makes a real run of a speculative one, whose inputs have been the right ones. It takes the
    /// rest of them, in order.
    void confirm(std::vector<Item> others);

    /// Runs the actions before this one.
    void advance(size_t action);
    /// Hands out a result that is ready: see `place_stops`. The run lets go of it.
    Item take(size_t result);
    /// Runs the rest. Gives all results, with none in place of those that were taken.
    std::vector<Item> finish();
    /// How many actions may have had an effect, also if one of them has thrown.
    size_t actions_begun() const { return next_; }
    /// Whether it has thrown while it took the memory for its next actions.
    bool is_allocating() const { return is_allocating_; }

  private:
    /// Binds the inputs, and places none.
    Run(Runner& runner, RunStyle style, std::vector<Item> inputs);

    void start_segment();
    /// Runs actions of the current segment, up to this one.
    void perform_until(size_t end);

    Runner& runner_;
    Frame frame_;
    RunStyle style_;
    size_t next_ = 0;
    size_t phases_begun_ = 0;
    std::shared_ptr<Layout> layout_; ///< Of the current phase.
    const ArenaPlan::Segment* segment_ = nullptr;
    bool is_over_ = false; ///< It has finished, or failed.
    bool has_empty_outputs_ = false;
    bool is_allocating_ = false;
    std::vector<std::pair<size_t, int>> late_; ///< By the action that reads each, the last first.
    std::vector<bool> taken_;
    std::shared_ptr<Stopwatch> stopwatch_; ///< Null unless this run is timed.
  };

private:
  friend SegmentReplayer;

  void perform(Frame& frame, const Action& action, cuda::Tuning tuning);
  void perform(Frame& frame, const TorchCall& call);
  Item result(Frame& frame, const Argument& result) const;

  Program program_;
  std::shared_ptr<Host> host_;
  bool may_tune_;
  AsyncScalarReader scalar_reader_;
  std::vector<Item> held_;
  LoadedRoutines routines_;
  std::unordered_map<const Node*, Dispatched> dispatched_;
  std::unordered_map<const Node*, std::shared_ptr<LoopRunner>> loops_;
  std::vector<int> times_returned_; ///< For each buffer.
  std::vector<std::optional<size_t>> first_uses_;
  std::vector<Phase> phases_;
  std::atomic<int64_t> captured_ = 0; ///< How many actions its CUDA graphs hold in all.
  LayoutCache layouts_;
  std::atomic<uint64_t> runs_ = 0, replayed_ = 0, speculated_ = 0;
  std::vector<int> speculative_inputs_, other_inputs_;
  std::mutex accepted_lock_;
  std::unordered_set<uint64_t>
      accepted_sizes_; ///< Hashes of those that the guards have let through.
  mutable std::mutex timed_lock_;
  std::shared_ptr<const Stopwatch> timed_;
};

} // namespace hotpass::runtime
