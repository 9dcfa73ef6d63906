#include "runtime/cuda_graphs.h"

#include <utility>

#include "ir/convolution.h"
#include "runtime/runner.h"

namespace hotpass::runtime {
namespace {

/// CudaGraph costs as much as several runs, so work that comes once or twice is not worth it.
constexpr int kSightingsBeforeRecording = 3;
constexpr size_t kMostEntries = 64;
/// Each takes some of the GPU's memory from outside torch's allocator.
constexpr int kMostGraphs = 32;
constexpr uint64_t kRunsUntilStale = 1024;

/// Brings `known` up to date with what a launch takes in this run. Gives whether it was not.
bool refresh(std::vector<int64_t>& known, const Frame& frame, const Launch& launch) {
  known.resize(launch.operands.size() + launch.scalar_count);
  auto next = known.begin();
  bool has_changed = false;
  auto note = [&](int64_t word) { has_changed |= std::exchange(*next++, word) != word; };
  for (const auto& [view, needs_alignment] : launch.operands) {
    note(reinterpret_cast<intptr_t>(frame.data(view)));
    has_changed |= view.buffer >= 0 && !view.device.is_cuda(); // A number that goes by value.
  }
  std::for_each_n(frame.sizes(launch.scalars), launch.scalar_count, note);
  return has_changed;
}

} // namespace

/// Notes the graph's node for each kernel of a launch.
class SegmentReplayer::RecordingQueue : public DeviceQueue {
public:
  RecordingQueue(LoadedRoutines& routines, Frame& frame, cuda::CudaGraph& graph, Member& member)
      : DeviceQueue(routines, frame, *member.action), graph_(graph), member_(member) {}

  void submit(const cuda::KernelCall& call) override {
    DeviceQueue::submit(call);
    member_.kernels.push_back({graph_.last_node(), call});
  }

private:
  cuda::CudaGraph& graph_;
  Member& member_;
};

/// Gives those nodes new arguments, and queues nothing.
class SegmentReplayer::UpdatingQueue : public DeviceQueue {
public:
  UpdatingQueue(LoadedRoutines& routines, Frame& frame, cuda::CudaGraph& graph, Member& member)
      : DeviceQueue(routines, frame, *member.action), graph_(graph), member_(member) {}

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

bool SegmentReplayer::run(Frame& frame) {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !can_record_ || cuda::is_capturing(frame.use(segment_.device))) {
    perform(frame, cuda::Tuning::when_frequent);
    return false;
  }
  Entry& entry = find(key_of(frame));
  if (entry.graph) {
    replay(frame, entry);
    return true;
  }
  bool is_due = ++entry.sightings % kSightingsBeforeRecording == 0 && has_room() &&
                std::get<bool>(frame.call("runtime.may_record", {})[0]);
  size_t requests = frame.requests();
  perform(frame, is_due ? cuda::Tuning::now : cuda::Tuning::when_frequent);
  scratch_bytes_ = frame.scratch_bytes();
  // What needed torch this time would need it every time.
  if (is_due && frame.requests() == requests) record(frame, entry);
  return false;
}

SegmentReplayer::Key SegmentReplayer::key_of(Frame& frame) const {
  Key key{reinterpret_cast<intptr_t>(frame.scratch(scratch_bytes_, segment_.device))};
  auto add_layout = [&](const View& view) {
    key.insert(key.end(), frame.sizes(view.sizes), frame.sizes(view.sizes) + view.rank);
    key.insert(key.end(), frame.sizes(view.strides), frame.sizes(view.strides) + view.rank);
  };
  auto add = [&](const View& view) {
    key.push_back(reinterpret_cast<intptr_t>(frame.data(view)));
    add_layout(view);
  };
  for (const Action& action : segment_.actions(runner_.program())) {
    if (const auto* call = std::get_if<LibraryCall>(&action.work)) {
      std::ranges::for_each(call->arguments, add);
      std::ranges::for_each(call->results, add);
      if (!is_convolution(call->node->op)) continue;
      key.push_back(frame.cudnn_settings());
      for_each_leaf(call->node->arguments, [&](const Argument& setting) {
        if (const auto* e = setting.get<Expr>()) key.push_back(frame.evaluate(*e));
      });
      continue;
    }
    for (const Launch::Operand& operand : std::get<Launch>(action.work).operands) {
      add_layout(operand.view);
      if (is_misaligned(frame, operand)) key.push_back(-1);
    }
  }
  return key;
}

SegmentReplayer::Entry& SegmentReplayer::find(Key key) {
  auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) {
    found = entries_.size() < kMostEntries
                ? entries_.emplace(entries_.end())
                : std::ranges::min_element(
                      entries_, {},
                      [](const Entry& entry) {
                        return std::pair(entry.graph != nullptr, entry.last_run);
                      });
    *found = {.key = std::move(key)};
  }
  found->last_run = ++runs_;
  return *found;
}

bool SegmentReplayer::has_room() {
  int kept = 0;
  for (Entry& entry : entries_) {
    if (runs_ - entry.last_run > kRunsUntilStale) entry = {};
    kept += entry.graph != nullptr ? 1 : 0;
  }
  return kept < kMostGraphs;
}

void SegmentReplayer::perform(Frame& frame, cuda::Tuning tuning) {
  for (const Action& action : segment_.actions(runner_.program()))
    runner_.perform(frame, action, tuning);
}

void SegmentReplayer::record(Frame& frame, Entry& entry) {
  cuda::Stream stream = frame.use(segment_.device);
  try {
    auto graph = std::make_unique<cuda::CudaGraph>();
    frame.divert(graph->stream());
    for (const Action& action : segment_.actions(runner_.program())) {
      const auto* launch = std::get_if<Launch>(&action.work);
      if (launch == nullptr) {
        runner_.perform(frame, action, cuda::Tuning::never);
        continue;
      }
      Member& member = entry.members.emplace_back(Member{&action});
      refresh(member.arguments, frame, *launch);
      RecordingQueue(runner_.routines_, frame, *graph, member).run();
    }
    graph->finish();
    entry.graph = std::move(graph);
  } catch (const Error&) { // As with an old driver. The work itself has been queued.
    can_record_ = false;
    entries_.clear();
  }
  frame.divert(stream);
}

void SegmentReplayer::replay(Frame& frame, Entry& entry) {
  for (Member& member : entry.members) {
    if (!refresh(member.arguments, frame, std::get<Launch>(member.action->work))) continue;
    Key arguments = std::exchange(member.arguments, {}); // Not known, if the update fails.
    UpdatingQueue(runner_.routines_, frame, *entry.graph, member).run();
    member.arguments = std::move(arguments);
  }
  entry.graph->replay(frame.use(segment_.device));
}

} // namespace hotpass::runtime
