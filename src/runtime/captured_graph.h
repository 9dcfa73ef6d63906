#pragma once

#include "runtime/launches.h"

/// How actions become a CUDA graph, and what that graph then depends on.
namespace hotpass::runtime {

/// What some actions are given in one run.
struct Bindings {
  std::vector<int64_t> shape; ///< Sizes, alignments and settings, which decide what is launched.
  void* scratch = nullptr;
  std::vector<int64_t> words; ///< The addresses and scalars of one action after another.
};

/// Reads the bindings of the actions that may join a graph on one device.
class BindingReader {
public:
  BindingReader(std::span<const Action> actions, Device device);

  Bindings read(Frame& frame, size_t scratch_bytes) const;

  auto words_of(auto& bindings, size_t action) const {
    return std::span(bindings.words)
        .subspan(starts_[action], starts_[action + 1] - starts_[action]);
  }
  bool differ(const Bindings& a, const Bindings& b, size_t action) const {
    return !std::ranges::equal(words_of(a, action), words_of(b, action));
  }

private:
  /// An address or, with no view, a scalar.
  struct Word {
    const View* view;
    SizeSlot scalar = 0;
  };

  void add(const View& view);
  void add_settings(const Node& node);

  Device device_;
  std::vector<Word> words_;
  std::vector<size_t> starts_; ///< Of each action's words, and then their end.
  std::vector<SizeSlot> sizes_;
  std::vector<Expr> settings_;
  bool follows_torch_settings_ = false;
};

/// While one is held, no other thread captures, or has torch wait for a whole device.
class CapturePermit {
public:
  explicit CapturePermit(Frame& frame);
  ~CapturePermit();
  CapturePermit(const CapturePermit&) = delete;
  CapturePermit& operator=(const CapturePermit&) = delete;

  /// False if another thread has not made way in time.
  explicit operator bool() const { return is_held_; }

private:
  Frame& frame_;
  bool is_held_;
};

/// A CUDA graph that knows the nodes of each action. Capturing runs nothing.
class CapturedGraph {
public:
  /// Diverts the frame until `finish`. That needs a `CapturePermit`.
  CapturedGraph(Frame& frame, Device device);
  ~CapturedGraph();
  CapturedGraph(const CapturedGraph&) = delete;
  CapturedGraph& operator=(const CapturedGraph&) = delete;

  /// `call_library` makes the action's call if it is a `LibraryCall`.
  void add(LoadedRoutines& routines, const Action& action,
           const std::function<void()>& call_library);
  void finish();

  /// Whether the action at this position has nodes that only a library knows how to fill in.
  bool is_fixed(size_t member) const { return members_[member].is_fixed; }
  /// Whether it takes a tensor on the CPU by value, and so must be updated before each replay.
  bool reads_host(size_t member) const { return members_[member].reads_host; }
  /// Gives the kernels of an action that is not fixed the operands that it has in `frame`.
  void update(LoadedRoutines& routines, Frame& frame, size_t member);
  void replay(cuda::Stream stream) { graph_.replay(stream); }

private:
  struct Kernel {
    cuda::CudaGraph::Node node;
    cuda::KernelCall call;
  };
  struct Member {
    const Action* action;
    bool is_fixed = true, reads_host = false;
    std::vector<Kernel> kernels;
  };
  class CapturingQueue;
  class UpdatingQueue;

  void add(const TorchCall& call);

  Frame* frame_; ///< Until the capture ends.
  Device device_;
  cuda::Stream stream_;
  cuda::CudaGraph graph_;
  std::vector<Member> members_;
};

} // namespace hotpass::runtime
