#include "runtime/captured_graph.h"

#include <utility>

#include "ir/convolution.h"

namespace hotpass::runtime {

BindingReader::BindingReader(std::span<const Action> actions, Device device) : device_(device) {
  for (const Action& action : actions) {
    starts_.push_back(words_.size());
    if (!action.only_queues || action.device != device) continue;
    if (const auto* launch = std::get_if<Launch>(&action.work)) {
      for (const Launch::Operand& operand : launch->operands) add(operand.view);
      for (int k = 0; k < launch->scalar_count; ++k)
        words_.push_back({nullptr, launch->scalars + k});
    } else if (const auto* library = std::get_if<LibraryCall>(&action.work)) {
      for (const View& view : library->arguments) add(view);
      for (const View& view : library->results) add(view);
      if (is_convolution(library->node->op) || library->arguments[0].dtype == DType::f32)
        add_settings(*library->node);
    } else if (const auto* call = std::get_if<TorchCall>(&action.work)) {
      for (const View& view : call->operands) add(view);
      for (const View& view : call->targets) add(view);
      add_settings(*call->node);
    }
  }
  starts_.push_back(words_.size());
  std::ranges::sort(sizes_);
  sizes_.erase(std::ranges::unique(sizes_).begin(), sizes_.end());
}

void BindingReader::add(const View& view) {
  // A number on the CPU goes by value, so its address means nothing.
  if (view.buffer < 0 || !view.device.is_cuda()) return;
  words_.push_back({&view});
  for (int k = 0; k < view.rank; ++k)
    sizes_.insert(sizes_.end(), {view.sizes + k, view.strides + k});
}

void BindingReader::add_settings(const Node& node) {
  follows_torch_settings_ = true;
  for_each_leaf(node.arguments, [&](const Argument& argument) {
    if (const auto* e = argument.get<Expr>(); e != nullptr && !e->constant())
      settings_.push_back(*e);
  });
}

Bindings BindingReader::read(Frame& frame, size_t scratch_bytes) const {
  Bindings now{.shape = {reinterpret_cast<intptr_t>(frame.use(device_)),
                         static_cast<int64_t>(scratch_bytes),
                         follows_torch_settings_ ? frame.library_settings().bits : 0},
               .scratch = scratch_bytes > 0 ? frame.scratch(scratch_bytes, device_) : nullptr};
  for (SizeSlot slot : sizes_) now.shape.push_back(frame.size(slot));
  for (Expr e : settings_) now.shape.push_back(frame.evaluate(e));
  now.words.reserve(words_.size());
  for (const auto& [view, scalar] : words_) {
    const int64_t word =
        view != nullptr ? reinterpret_cast<intptr_t>(frame.data(*view)) : frame.size(scalar);
    if (view != nullptr && word % 16 != 0) now.shape.push_back(std::ssize(now.words));
    now.words.push_back(word);
  }
  return now;
}

CapturePermit::CapturePermit(Frame& frame)
    : frame_(frame), is_held_(std::get<bool>(frame.call("runtime.begin_capture", {})[0])) {}

CapturePermit::~CapturePermit() {
  try {
    if (is_held_) frame_.call("runtime.end_capture", {});
  } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): only a signal can raise there.
  }
}

/// Notes the graph's node for each kernel of a launch.
class CapturedGraph::CapturingQueue : public DeviceQueue {
public:
  CapturingQueue(LoadedRoutines& routines, CapturedGraph& graph, Member& member)
      : DeviceQueue(routines, *graph.frame_, *member.action, cuda::Tuning::never), graph_(graph),
        member_(member) {}

  void submit(const cuda::KernelCall& call) override {
    DeviceQueue::submit(call);
    member_.kernels.push_back({graph_.graph_.last_node(), call});
  }
  void clear_words(void* first, size_t count) override {
    DeviceQueue::clear_words(first, count);
    scratch_fills_ += graph_.frame_->is_scratch(first) ? 1 : 0;
  }
  /// How many of the launch's nodes stay right, or can be updated, when its operands move.
  size_t known_nodes() const { return member_.kernels.size() + scratch_fills_; }

private:
  CapturedGraph& graph_;
  Member& member_;
  size_t scratch_fills_ = 0;
};

/// Gives those nodes new arguments, and queues nothing.
class CapturedGraph::UpdatingQueue : public DeviceQueue {
public:
  UpdatingQueue(LoadedRoutines& routines, Frame& frame, cuda::CudaGraph& graph, Member& member)
      : DeviceQueue(routines, frame, *member.action, cuda::Tuning::never), graph_(graph),
        member_(member) {}

  void submit(const cuda::KernelCall& call) override {
    Kernel& kernel = member_.kernels.at(next_++);
    if (call == kernel.call) return;
    graph_.update(kernel.node, call);
    kernel.call = call;
  }
  void clear_words(void*, size_t) override {} // The workspace is where it was.
  bool is_direct() override { return false; }

private:
  cuda::CudaGraph& graph_;
  Member& member_;
  size_t next_ = 0;
};

CapturedGraph::CapturedGraph(Frame& frame, Device device)
    : frame_(&frame), device_(device), stream_(cuda::capture_stream_for(frame.use(device))),
      graph_(stream_) {
  frame.divert(stream_);
}

CapturedGraph::~CapturedGraph() {
  if (frame_ != nullptr) frame_->divert(nullptr);
}

void CapturedGraph::add(LoadedRoutines& routines, const Action& action,
                        const std::function<void()>& call_library) {
  Member& member = members_.emplace_back(Member{&action});
  if (const auto* call = std::get_if<TorchCall>(&action.work)) return add(*call);
  const auto* launch = std::get_if<Launch>(&action.work);
  if (launch == nullptr) return call_library();

  const size_t before = graph_.size();
  CapturingQueue queue(routines, *this, member);
  queue.run();
  member.is_fixed = graph_.size() != before + queue.known_nodes();
  member.reads_host = std::ranges::any_of(launch->operands, [](const Launch::Operand& operand) {
    return operand.view.buffer >= 0 && !operand.view.device.is_cuda();
  });
  HOTPASS_CHECK(!member.is_fixed || !member.reads_host, "a number would be captured for good");
}

void CapturedGraph::add(const TorchCall& call) {
  std::vector<Item> operands;
  for (const View& view : call.operands) operands.emplace_back(frame_->tensor_over(view));
  Argument::List targets;
  for (const View& view : call.targets) {
    targets.emplace_back();
    if (view.buffer < 0) continue;
    targets.back() = Argument::Operand{static_cast<int>(operands.size())};
    operands.emplace_back(frame_->tensor_over(view));
  }
  std::vector<Item> answer =
      frame_->call("runtime.capture",
                   {call.node->name, device_, Expr(reinterpret_cast<intptr_t>(stream_)),
                    std::move(targets), Argument::List(call.node->arguments)},
                   operands);
  HOTPASS_CHECK(std::get<bool>(answer[0]), call.node->name, " cannot be captured");
}

void CapturedGraph::finish() {
  std::exchange(frame_, nullptr)->divert(nullptr);
  graph_.finish();
}

void CapturedGraph::update(LoadedRoutines& routines, Frame& frame, size_t member) {
  UpdatingQueue(routines, frame, graph_, members_[member]).run();
}

} // namespace hotpass::runtime
