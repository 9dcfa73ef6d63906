#pragma once

#include <mutex>

#include "program/graph_segments.h"
#include "runtime/frame.h"

namespace hotpass::runtime {

class Runner;

/// Queues one segment of a program: launch by launch at first, and as a CUDA graph once the same
/// work has come a few times.
///
/// A graph owns no memory. It is used only if every operand of its libraries is where it was, with
/// the same sizes and strides. Generated kernels may differ, and are brought up to date. So are the
/// masks and the seed of attention: they are tiny, and move whenever the user keeps a loss.
class SegmentReplayer {
public:
  SegmentReplayer(Runner& runner, GraphSegment segment)
      : runner_(runner), segment_(std::move(segment)) {}

  const GraphSegment& segment() const { return segment_; }
  /// All buffers of the segment must have their memory. Gives whether a graph was used.
  bool run(Frame& frame);

private:
  using Key = std::vector<int64_t>;
  struct Kernel {
    cuda::CudaGraph::Node node;
    cuda::KernelCall call;
  };
  using Movables = std::array<void*, 3>;
  /// An action whose kernels are our own.
  struct Member {
    const Program::Action* action;
    Movables movables;
    std::vector<Kernel> kernels;
  };
  struct Entry {
    Key key;
    uint64_t last_run = 0;
    int sightings = 0;
    std::unique_ptr<cuda::CudaGraph> graph;
    std::vector<Member> members;
  };

  static Movables movables_of(const Frame& frame, const Program::Action& action);
  Key key_of(Frame& frame) const;
  Entry& find(Key key);
  bool has_room();
  void perform(Frame& frame, cuda::Tuning tuning);
  void record(Frame& frame, Entry& entry);
  void replay(Frame& frame, Entry& entry);

  Runner& runner_;
  GraphSegment segment_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  uint64_t runs_ = 0;
  size_t scratch_bytes_ = 0; ///< The most that a run has needed.
  bool can_record_ = true;
};

} // namespace hotpass::runtime
