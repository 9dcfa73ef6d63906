#pragma once

#include <mutex>

#include "cuda/libraries/cublaslt.h"
#include "program/graph_segments.h"
#include "runtime/frame.h"

namespace hotpass::runtime {

class Runner;

/// Queues one segment of a program: launch by launch at first, and as a CUDA graph once the same
/// work has come a few times.
///
/// A graph owns no memory. It is used only if every operand of its library calls is where it was,
/// with the same sizes and strides. The operands of our own launches may have moved, and their
/// kernels then get new arguments before the replay.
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
  /// A `Launch` in a graph.
  struct Member {
    const Action* action;
    Key arguments; ///< The addresses and scalars that its kernels were last given.
    std::vector<Kernel> kernels;
  };
  class RecordingQueue;
  class UpdatingQueue;
  struct Entry {
    Key key;
    uint64_t last_run = 0;
    int sightings = 0;
    std::unique_ptr<cuda::CudaGraph> graph;
    std::vector<Member> members;
  };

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
