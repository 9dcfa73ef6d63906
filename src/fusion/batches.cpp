#include "fusion/plan.h"

namespace hotpass {
namespace {

constexpr size_t kShortestRun = 8;
/// A kernel that moves up allocates its results sooner.
constexpr int64_t kLargestEarlyBuffer = 1 << 20;

/// A kernel with its buffers numbered as they appear, so that twins compare equal.
std::string identity_of(const Step& step, const Plan& plan) {
  Kernel kernel = step.kernel;
  std::unordered_map<int, int> numbers;
  std::string text = str(step.device, step.tiling.grid_across, ' ', step.tiling.grid_down);
  for (Instruction& i : kernel.code) {
    if (i.code != Code::load && i.code != Code::store) continue;
    text += plan.buffers[i.buffer].type.device == step.device ? 'd' : 'h';
    i.buffer = numbers.emplace(i.buffer, numbers.size()).first->second;
  }
  return str(text, ' ', step.tiling.across, ' ', step.tiling.down, kernel);
}

/// Batches the kernels of a run that has no other steps.
class Batcher {
public:
  Batcher(const Plan& plan, std::vector<Step>& out) : plan_(plan), out_(out) {}

  void add(Step step) {
    size_t earliest = 0;
    bool may_move = true;
    step.for_each_buffer([&](int index, bool is_written) {
      const Buffer& buffer = plan_.buffers[index];
      earliest = std::max(earliest, is_written ? uses_[index].after_use : uses_[index].after_write);
      may_move &= !is_written || buffer.source == Buffer::given ||
                  buffer.type.bytes_hint() <= kLargestEarlyBuffer;
    });
    std::vector<size_t>& twins = batches_[identity_of(step, plan_)];
    auto host = std::find_if(std::ranges::lower_bound(twins, earliest), twins.end(), [&](size_t k) {
      return out_[k].twins.size() + 1 < batch_capacity(step.kernel);
    });
    size_t place = may_move && host != twins.end() ? *host : out_.size();
    step.for_each_buffer([&](int index, bool is_written) {
      uses_[index].after_use = std::max(uses_[index].after_use, place + 1);
      if (is_written) uses_[index].after_write = place + 1;
    });
    if (place < out_.size()) return out_[place].twins.push_back(std::move(step.kernel));
    twins.push_back(place);
    out_.push_back(std::move(step));
  }

private:
  /// The first positions at which a buffer may be written, and read.
  struct Use {
    size_t after_use = 0;
    size_t after_write = 0;
  };
  const Plan& plan_;
  std::vector<Step>& out_;
  std::unordered_map<int, Use> uses_;
  std::unordered_map<std::string, std::vector<size_t>> batches_;
};

} // namespace

void batch(Plan& plan, const Options& options) {
  auto ends_run = [&](Step& step) {
    bool is_apart = step.node != nullptr || step.is_barrier || !options.target(step.device).cuda;
    step.for_each_buffer([&](int buffer, bool) { is_apart |= plan.buffers[buffer].is_shared; });
    return is_apart;
  };
  std::vector<Step> steps;
  for (auto begin = plan.steps.begin(); begin != plan.steps.end();) {
    auto end = std::max(std::find_if(begin, plan.steps.end(), ends_run), begin + 1);
    bool is_long = static_cast<size_t>(end - begin) >= kShortestRun;
    for (Batcher batcher(plan, steps); begin != end; ++begin)
      is_long ? batcher.add(std::move(*begin)) : steps.push_back(std::move(*begin));
  }
  plan.steps = std::move(steps);
}

} // namespace hotpass
