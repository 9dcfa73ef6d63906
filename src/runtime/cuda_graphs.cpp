#include "runtime/cuda_graphs.h"

#include "runtime/runner.h"

namespace hotpass::runtime {
namespace {

/// CudaGraph costs as much as several runs, so work that comes once or twice is not worth it.
constexpr int kSightingsBeforeRecording = 3;
constexpr size_t kMostEntries = 64;
/// Each takes some of the GPU's memory from outside torch's allocator.
constexpr int kMostGraphs = 32;
constexpr uint64_t kRunsUntilStale = 1024;
constexpr std::array<size_t, 3> kMovables{AttentionArgument::key_mask, AttentionArgument::documents,
                                          AttentionArgument::seed};

} // namespace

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

SegmentReplayer::Movables SegmentReplayer::movables_of(const Frame& frame,
                                                       const Program::Action& action) {
  Movables addresses{};
  if (const auto* attend = std::get_if<Attend>(&action.work)) {
    std::ranges::transform(kMovables, addresses.begin(),
                           [&](size_t k) { return frame.data(attend->arguments[k]); });
  }
  return addresses;
}

SegmentReplayer::Key SegmentReplayer::key_of(Frame& frame) const {
  Key key{reinterpret_cast<intptr_t>(frame.scratch(scratch_bytes_))};
  auto add = [&](const View& view) {
    key.push_back(reinterpret_cast<intptr_t>(frame.data(view)));
    key.insert(key.end(), frame.sizes(view.sizes), frame.sizes(view.sizes) + view.rank);
    key.insert(key.end(), frame.sizes(view.strides), frame.sizes(view.strides) + view.rank);
  };
  for (const Program::Action& action : segment_.actions(runner_.program())) {
    if (const auto* product = std::get_if<Product>(&action.work)) {
      for (const View* view : {&product->a, &product->b, &product->bias, &product->out}) add(*view);
    } else if (const auto* attend = std::get_if<Attend>(&action.work)) {
      for (size_t k = 0; k < attend->arguments.size(); ++k) {
        if (std::ranges::count(kMovables, k) == 0) add(attend->arguments[k]);
      }
      std::ranges::for_each(attend->results, add);
      key.push_back(frame.size(attend->window));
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
  for (const Program::Action& action : segment_.actions(runner_.program()))
    runner_.perform(frame, action, tuning);
}

void SegmentReplayer::record(Frame& frame, Entry& entry) {
  cuda::Stream stream = frame.use(segment_.device);
  try {
    auto graph = std::make_unique<cuda::CudaGraph>();
    frame.divert(graph->stream());
    for (const Program::Action& action : segment_.actions(runner_.program())) {
      if (std::holds_alternative<Product>(action.work)) {
        runner_.perform(frame, action, cuda::Tuning::never);
        continue;
      }
      Member& member = entry.members.emplace_back(Member{&action, movables_of(frame, action)});
      runner_.bind(frame, action, [&](const cuda::KernelCall& call) {
        cuda::launch(call, graph->stream());
        member.kernels.push_back({recording->last_node(), call});
      });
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
    Movables movables = movables_of(frame, *member.action);
    if (std::holds_alternative<Attend>(member.action->work) && movables == member.movables)
      continue;
    auto next = member.kernels.begin();
    runner_.bind(frame, *member.action, [&entry, &next](const cuda::KernelCall& call) {
      Kernel& kernel = *next++;
      if (call == kernel.call) return;
      entry.graph->update(kernel.node, call);
      kernel.call = call;
    });
    member.movables = movables;
  }
  entry.graph->replay(frame.use(segment_.device));
}

} // namespace hotpass::runtime
