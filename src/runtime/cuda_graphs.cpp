#include "runtime/cuda_graphs.h"

#include <utility>

#include "program/capturable_calls.h"
#include "runtime/runner.h"
#include "support/hash.h"

namespace hotpass::runtime {
namespace {

/// Not counting the first run at these sizes. A capture costs as much as several runs.
constexpr int kSightingsBeforeCapture = 2;
constexpr size_t kMostSightings = 64;
/// One for each place in a cycle of addresses, as when several forwards wait for their backwards.
constexpr size_t kMostVariants = 8;
constexpr uint64_t kRunsUntilVariantIsStale = 64;
/// Each graph takes some of the GPU's memory from outside torch's allocator.
constexpr int64_t kMostCopiesOfProgram = 32;
/// After this many runs in a row without a graph, the addresses are taken to have no cycle.
constexpr int kMissesBeforeGivingWay = kSightingsBeforeCapture * kMostVariants;
constexpr uint64_t kRunsBeforeTryingAgain = 1024;
constexpr int kMostBackOff = 10;

int64_t bytes_of_call(const TorchCall& call, const Frame& frame) {
  int64_t bytes = 0;
  for (const auto* views : {&call.operands, &call.targets}) {
    for (const View& view : *views) bytes += span_bytes(view, frame.sizes());
  }
  return bytes;
}

} // namespace

std::unique_ptr<SegmentReplayer> SegmentReplayer::make(Runner& runner, size_t begin, size_t end) {
  auto actions = std::span(runner.program().actions).subspan(begin, end - begin);
  auto first = std::ranges::find_if(
      actions, [](const Action& action) { return action.only_queues && action.device.is_cuda(); });
  if (first == actions.end()) return nullptr;
  return std::make_unique<SegmentReplayer>(runner, actions, first->device);
}

SegmentReplayer::SegmentReplayer(Runner& runner, std::span<const Action> actions, Device device)
    : runner_(runner), actions_(actions), device_(device), reader_(actions, device),
      habits_(actions.size()) {
  for (size_t k = 0; k < actions.size(); ++k)
    habits_[k].calls_library = !std::holds_alternative<Launch>(actions[k].work);
}

size_t SegmentReplayer::run(Frame& frame) {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || cuda::is_capturing(frame.use(device_))) {
    for (const Action& action : actions_)
      runner_.perform(frame, action, cuda::Tuning::when_frequent);
    return 0;
  }
  if (++runs_ % kRunsBeforeTryingAgain == 0 &&
      std::ranges::any_of(habits_, &Habits::keeps_moving)) {
    for (Habits& habits : habits_) habits.keeps_moving = false;
    forget_variants();
  }
  Bindings now = reader_.read(frame, scratch_bytes_);
  for (Variant& variant : variants_) {
    if (matches(variant, now)) return replay(frame, variant, now);
  }

  const bool captures = is_due(now);
  frame.take_scratch_need();
  perform(frame, 0, actions_.size(), captures ? cuda::Tuning::now : cuda::Tuning::when_frequent);
  const size_t need = frame.take_scratch_need();
  if (std::exchange(scratch_bytes_, need) == need && captures) add_variant(frame, now);
  missed_ = std::move(now);
  return 0;
}

bool SegmentReplayer::may_join(size_t action) const {
  return actions_[action].only_queues && actions_[action].device == device_ &&
         !habits_[action].needs_host && !habits_[action].keeps_moving;
}

bool SegmentReplayer::matches(const Variant& variant, const Bindings& now) const {
  const Bindings& then = variant.bindings;
  if (then.shape != now.shape || then.scratch != now.scratch) return false;
  if (then.words == now.words) return true;
  for (const auto& [begin, end, graph] : variant.pieces) {
    for (size_t k = begin; k < end && graph; ++k) {
      if (graph->is_fixed(k - begin) && reader_.differ(then, now, k)) return false;
    }
  }
  return true;
}

bool SegmentReplayer::is_due(const Bindings& now) {
  note_moves(now);
  uint64_t hash = reinterpret_cast<uintptr_t>(now.scratch);
  for (int64_t word : now.shape) hash = mix(hash, word);
  for (size_t k = 0; k < actions_.size(); ++k) {
    if (!habits_[k].calls_library || !may_join(k)) continue;
    for (int64_t word : reader_.words_of(now, k)) hash = mix(hash, word);
  }
  if (sightings_.size() == kMostSightings && !sightings_.contains(hash)) sightings_.clear();
  if (++sightings_[hash] % (kSightingsBeforeCapture << failures_) != 0 || !make_room())
    return false;
  misses_ = 0;
  return true;
}

void SegmentReplayer::note_moves(const Bindings& now) {
  if (missed_.shape != now.shape) return;
  for (size_t k = 0; k < actions_.size(); ++k) {
    if (misses_ == 0) habits_[k].moves = 0;
    if (habits_[k].calls_library && reader_.differ(missed_, now, k)) ++habits_[k].moves;
  }
  if (++misses_ < kMissesBeforeGivingWay) return;
  misses_ = 0;
  for (Habits& habits : habits_) habits.keeps_moving |= habits.moves > 1;
}

bool SegmentReplayer::make_room() {
  auto is_full = [&] {
    return variants_.size() == kMostVariants ||
           runner_.captured_ >= kMostCopiesOfProgram * std::ssize(runner_.program().actions);
  };
  auto oldest = std::ranges::min_element(variants_, {}, &Variant::last_run);
  if (oldest != variants_.end() && runs_ - oldest->last_run > kRunsUntilVariantIsStale) {
    runner_.captured_ -= oldest->size;
    variants_.erase(oldest);
  }
  return !is_full();
}

void SegmentReplayer::forget_variants() {
  for (const Variant& variant : variants_) runner_.captured_ -= variant.size;
  variants_.clear();
}

void SegmentReplayer::perform(Frame& frame, size_t begin, size_t end, cuda::Tuning tuning) {
  for (size_t k = begin; k < end; ++k) {
    const size_t borrowings = frame.borrowings();
    runner_.perform(frame, actions_[k], tuning);
    if (tuning != cuda::Tuning::now) continue;
    const auto* call = std::get_if<TorchCall>(&actions_[k].work);
    habits_[k].needs_host |= call != nullptr ? bytes_of_call(*call, frame) > kMostCapturedCallBytes
                                             : frame.borrowings() != borrowings;
  }
}

void SegmentReplayer::add_variant(Frame& frame, const Bindings& now) {
  if (frame.scratch(scratch_bytes_, device_) != now.scratch && scratch_bytes_ > 0) return;
  const CapturePermit permit(frame);
  if (!permit) return;
  Variant variant{.bindings = now, .last_run = runs_};
  for (size_t begin = 0, end = 0; begin < actions_.size(); begin = end) {
    for (end = begin + 1; end < actions_.size() && may_join(end) == may_join(begin);) ++end;
    Piece& piece = variant.pieces.emplace_back(Piece{begin, end});
    if (!may_join(begin) || end - begin < kFewestGraphActions) continue;
    piece.graph = capture(frame, begin, end);
    if (!piece.graph) {
      failures_ = std::min(failures_ + 1, kMostBackOff);
      return;
    }
    variant.size += static_cast<int64_t>(end - begin);
  }
  failures_ = 0;
  runner_.captured_ += variant.size;
  variants_.push_back(std::move(variant));
}

std::unique_ptr<CapturedGraph> SegmentReplayer::capture(Frame& frame, size_t begin, size_t end) {
  size_t k = begin;
  try {
    auto graph = std::make_unique<CapturedGraph>(frame, device_);
    for (; k < end; ++k) {
      graph->add(runner_.routines_, actions_[k],
                 [&] { runner_.perform(frame, actions_[k], cuda::Tuning::never); });
      habits_[k].calls_library = graph->is_fixed(k - begin);
    }
    graph->finish();
    return graph;
  } catch (const std::runtime_error&) { // The work itself has been queued, so nothing is lost.
    // The action may be to blame. If it is not, leaving it out costs one launch.
    if (k < end) habits_[k].needs_host = true;
    return nullptr;
  }
}

size_t SegmentReplayer::replay(Frame& frame, Variant& variant, const Bindings& now) {
  variant.last_run = runs_;
  misses_ = 0;
  const bool has_moved = variant.bindings.words != now.words;
  size_t replayed = 0;
  for (auto& [begin, end, graph] : variant.pieces) {
    // An action between the graphs may have asked for more scratch memory.
    if (!graph || (scratch_bytes_ > 0 && frame.scratch(scratch_bytes_, device_) != now.scratch)) {
      perform(frame, begin, end, cuda::Tuning::when_frequent);
      continue;
    }
    for (size_t k = begin; k < end; ++k) {
      if (!graph->reads_host(k - begin) && !(has_moved && reader_.differ(variant.bindings, now, k)))
        continue;
      std::span<int64_t> words = reader_.words_of(variant.bindings, k);
      std::ranges::fill(words, -1); // In case the update fails half way.
      graph->update(runner_.routines_, frame, k - begin);
      std::ranges::copy(reader_.words_of(now, k), words.begin());
    }
    graph->replay(frame.use(device_));
    replayed += end - begin;
  }
  return replayed;
}

} // namespace hotpass::runtime
