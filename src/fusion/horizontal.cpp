#include <unordered_set>

#include "fusion/plan.h"

namespace hotpass {
namespace {

constexpr size_t kShortestRun = 8;
/// A kernel that moves up allocates its results sooner.
constexpr int64_t kLargestEarlyBuffer = 1 << 20;
/// One that moves down frees its operands later.
constexpr int64_t kMostHeldByLeaf = 8 << 20;
/// The most that all of either kind hold at once.
constexpr int64_t kMostHeld = 64 << 20;

/// A kernel with its buffers numbered as they appear, so that twins compare equal.
std::string identity_of(const Step& step, const Plan& plan) {
  Kernel kernel = step.kernel;
  std::unordered_map<int, int> numbers;
  std::string text = str(step.device, step.tiling.grid_across, ' ', step.tiling.grid_down);
  for (Instruction& i : kernel.code) {
    if (!i.is_access()) continue;
    text += plan.buffers[i.buffer].type.device == step.device ? 'd' : 'h';
    i.buffer = numbers.emplace(i.buffer, numbers.size()).first->second;
  }
  return str(text, ' ', step.tiling.across, ' ', step.tiling.down, kernel);
}

bool is_gpu_kernel(const Step& step, const Options& options) {
  return step.node == nullptr && options.target(step.device).cuda;
}

/// Moves kernels whose results the run does not use, such as the last steps of small gradients,
/// down to where they meet their twins from other layers.
void defer_leaves(std::span<Step> run, const Plan& plan, const Options& options) {
  std::unordered_map<int, bool> later; // The buffers that steps which stay use, and if they write.
  std::vector<std::optional<int64_t>> held(run.size()); // What each that may move keeps alive.
  for (size_t k = run.size(); k-- > 0;) {
    bool may_move = is_gpu_kernel(run[k], options);
    std::map<int, int64_t> kept;
    run[k].for_each_buffer([&](int index, bool is_written) {
      auto found = later.find(index);
      may_move &= found == later.end() || (!is_written && !found->second);
      if (!is_written && found == later.end()) kept[index] = plan.buffers[index].type.bytes_hint();
    });
    int64_t bytes = 0;
    for (auto [index, size] : kept) bytes = saturating_add(bytes, size);
    if (may_move && bytes <= kMostHeldByLeaf) {
      held[k] = bytes;
    } else {
      run[k].for_each_buffer([&](int index, bool is_written) { later[index] |= is_written; });
    }
  }
  std::vector<Step> waiting;
  int64_t bytes = 0;
  auto out = run.begin();
  for (size_t k = 0; k < run.size(); ++k) {
    if (held[k]) {
      waiting.push_back(std::move(run[k]));
      bytes += *held[k];
    } else {
      *out++ = Step(std::move(run[k]));
    }
    if (bytes < kMostHeld && k + 1 < run.size()) continue;
    out = std::ranges::move(waiting, out).out;
    waiting.clear();
    bytes = 0;
  }
}

/// Moves each kernel of a run up to the first of its twins that it may join.
class Batcher {
public:
  Batcher(const Plan& plan, const Options& options, const std::unordered_set<int>& results,
          std::vector<Step>& out)
      : plan_(plan), options_(options), results_(results), out_(out) {}

  void add(Step step) {
    size_t earliest = floor_;
    int64_t early = 0;
    bool may_move = is_gpu_kernel(step, options_);
    step.for_each_buffer([&](int index, bool is_written) {
      const Buffer& buffer = plan_.buffers[index];
      earliest = std::max(earliest, is_written ? uses_[index].after_use : uses_[index].after_write);
      if (!is_written || buffer.source == Buffer::given || results_.contains(index)) return;
      may_move &= buffer.type.bytes_hint() <= kLargestEarlyBuffer;
      early = saturating_add(early, buffer.type.bytes_hint());
    });
    size_t place = may_move ? choose_place(step, earliest) : out_.size();
    step.for_each_buffer([&](int index, bool is_written) {
      uses_[index].after_use = std::max(uses_[index].after_use, place + 1);
      if (is_written) uses_[index].after_write = place + 1;
    });
    if (place == out_.size()) return out_.push_back(std::move(step));
    out_[place].twins.push_back(std::move(step.kernel));
    if ((held_ += early) < kMostHeld) return;
    floor_ = out_.size();
    held_ = 0;
  }

private:
  size_t choose_place(const Step& step, size_t earliest) {
    std::vector<size_t>& twins = batches_[identity_of(step, plan_)];
    auto host = std::find_if(std::ranges::lower_bound(twins, earliest), twins.end(), [&](size_t k) {
      return out_[k].twins.size() + 1 < batch_capacity(step.kernel);
    });
    return host != twins.end() ? *host : twins.emplace_back(out_.size());
  }

  /// The first positions at which a buffer may be written, and read.
  struct Use {
    size_t after_use = 0;
    size_t after_write = 0;
  };
  const Plan& plan_;
  const Options& options_;
  const std::unordered_set<int>& results_;
  std::vector<Step>& out_;
  size_t floor_ = 0; ///< No kernel moves above it.
  int64_t held_ = 0; ///< What those that have moved since allocate early.
  std::unordered_map<int, Use> uses_;
  std::unordered_map<std::string, std::vector<size_t>> batches_;
};

} // namespace

void batch(Plan& plan, const Options& options) {
  if (std::ranges::none_of(plan.steps, [&](auto& step) { return is_gpu_kernel(step, options); }))
    return;
  bool crosses = options.uses(Optimization::cross_layer_fusion);
  auto ends_run = [&](Step& step) {
    bool is_apart = step.is_barrier || &step == &plan.steps.back() ||
                    (!crosses && !is_gpu_kernel(step, options));
    step.for_each_buffer([&](int buffer, bool) { is_apart |= plan.buffers[buffer].is_shared; });
    return is_apart;
  };
  // These are held to the end in any case.
  std::unordered_set<int> results;
  if (crosses) plan.steps.back().for_each_buffer([&](int index, bool) { results.insert(index); });

  std::vector<Step> steps;
  for (auto begin = plan.steps.begin(); begin != plan.steps.end();) {
    auto end = std::max(std::find_if(begin, plan.steps.end(), ends_run), begin + 1);
    bool is_long = static_cast<size_t>(end - begin) >= kShortestRun;
    if (is_long && crosses) defer_leaves({begin, end}, plan, options);
    for (Batcher batcher(plan, options, results, steps); begin != end; ++begin)
      is_long ? batcher.add(std::move(*begin)) : steps.push_back(std::move(*begin));
  }
  plan.steps = std::move(steps);
}

} // namespace hotpass
