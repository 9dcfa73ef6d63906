#include <unordered_set>
#include <utility>

#include "fusion/dependencies.h"

namespace hotpass {
namespace {

constexpr size_t kShortestRun = 8;
/// A kernel whose results are needed within this many statements stays where it is.
constexpr size_t kShortestDelay = 128;
/// A kernel that moves up allocates its results sooner.
constexpr int64_t kLargestEarlyBuffer = 1 << 20;
/// One that moves down frees its operands later.
constexpr int64_t kMostHeldByLeaf = 8 << 20;
/// The most that all of either kind hold at once.
constexpr int64_t kMostHeld = 64 << 20;

/// A kernel with its buffers numbered as they appear, so that siblings compare equal.
std::string identity_of(const Statement& statement, const Plan& plan) {
  Kernel kernel = statement.kernel;
  std::unordered_map<int, int> numbers;
  std::string text =
      str(statement.device, statement.tiling.grid_across, ' ', statement.tiling.grid_down);
  for (Instruction& i : kernel.code) {
    if (!i.is_access()) continue;
    text += plan.buffers[i.buffer].type.device == statement.device ? 'd' : 'h';
    i.buffer = numbers.emplace(i.buffer, numbers.size()).first->second;
  }
  return str(text, ' ', statement.tiling.across, ' ', statement.tiling.down, kernel);
}

bool is_gpu_kernel(const Statement& statement, const Options& options) {
  return statement.node == nullptr && options.target(statement.device).cuda;
}

/// Moves kernels whose results the run uses only much later or never, such as the last sums of
/// small gradients, down to where they meet their siblings from other layers.
void defer_leaves(std::span<Statement> run, const Plan& plan, const Options& options) {
  const DependencyGraph dependencies(run);
  constexpr size_t kNever = std::numeric_limits<size_t>::max();
  std::vector<size_t> deadlines(run.size(), kNever); // The first that stays and depends on each.
  std::unordered_set<int> used_later; // The buffers that the statements that stay use.
  std::vector<std::optional<int64_t>> held(run.size()); // What each that may move keeps alive.
  for (size_t k = run.size(); k-- > 0;) {
    bool may_move = is_gpu_kernel(run[k], options) && deadlines[k] - k >= kShortestDelay;
    std::map<int, int64_t> kept;
    run[k].for_each_buffer([&](int index, bool is_written) {
      if (!is_written && !used_later.contains(index))
        kept[index] = plan.buffers[index].type.bytes_hint();
    });
    int64_t bytes = 0;
    for (auto [index, size] : kept) bytes = saturating_add(bytes, size);
    if (may_move && bytes <= kMostHeldByLeaf) {
      held[k] = bytes;
    } else {
      run[k].for_each_buffer([&](int index, bool) { used_later.insert(index); });
    }
    for (int other : dependencies.predecessors(k))
      deadlines[other] = std::min(deadlines[other], held[k] ? deadlines[k] : k);
  }
  std::vector<Statement> waiting;
  int64_t bytes = 0;
  size_t deadline = run.size();
  auto out = run.begin();
  for (size_t k = 0; k < run.size(); ++k) {
    if (held[k]) {
      waiting.push_back(std::move(run[k]));
      bytes += *held[k];
      deadline = std::min(deadline, deadlines[k]);
    } else {
      *out++ = Statement(std::move(run[k]));
    }
    if (bytes < kMostHeld && k + 1 < deadline) continue;
    out = std::ranges::move(waiting, out).out;
    waiting.clear();
    bytes = 0;
    deadline = run.size();
  }
}

/// Moves each kernel of a run up to the first of its siblings that it may join.
class Batcher {
public:
  Batcher(const Plan& plan, const Options& options, const std::unordered_set<int>& results,
          std::vector<Statement>& out)
      : plan_(plan), options_(options), results_(results), out_(out) {}

  /// `predecessors` are the earlier statements of the run that it depends on.
  void add(Statement statement, const std::vector<int>& predecessors) {
    size_t earliest = floor_;
    for (int other : predecessors) earliest = std::max(earliest, places_[other] + 1);
    int64_t early = 0;
    bool may_move = is_gpu_kernel(statement, options_);
    statement.for_each_buffer([&](int index, bool is_written) {
      const Buffer& buffer = plan_.buffers[index];
      if (!is_written || buffer.source == Buffer::given || results_.contains(index)) return;
      may_move &= buffer.type.bytes_hint() <= kLargestEarlyBuffer;
      early = saturating_add(early, buffer.type.bytes_hint());
    });
    size_t place = may_move ? choose_place(statement, earliest) : out_.size();
    places_.push_back(place);
    if (place == out_.size()) return out_.push_back(std::move(statement));
    out_[place].siblings.push_back(std::move(statement.kernel));
    if ((held_ += early) < kMostHeld) return;
    floor_ = out_.size();
    held_ = 0;
  }

private:
  size_t choose_place(const Statement& statement, size_t earliest) {
    std::vector<size_t>& siblings = batches_[identity_of(statement, plan_)];
    auto host =
        std::find_if(std::ranges::lower_bound(siblings, earliest), siblings.end(), [&](size_t k) {
          return out_[k].siblings.size() + 1 < batch_capacity(statement.kernel);
        });
    return host != siblings.end() ? *host : siblings.emplace_back(out_.size());
  }

  const Plan& plan_;
  const Options& options_;
  const std::unordered_set<int>& results_;
  std::vector<Statement>& out_;
  size_t floor_ = 0;           ///< No kernel moves above it.
  int64_t held_ = 0;           ///< What those that have moved since allocate early.
  std::vector<size_t> places_; ///< In `out_`, for each statement of the run so far.
  std::unordered_map<std::string, std::vector<size_t>> batches_;
};

} // namespace

void fuse_horizontally(Plan& plan, const Options& options) {
  if (std::ranges::none_of(plan.statements,
                           [&](auto& statement) { return is_gpu_kernel(statement, options); }))
    return;
  bool crosses = options.uses(Optimization::cross_layer_fusion);
  auto ends_run = [&](Statement& statement) {
    bool is_apart = statement.is_barrier || &statement == &plan.statements.back() ||
                    (!crosses && !is_gpu_kernel(statement, options));
    statement.for_each_buffer(
        [&](int buffer, bool) { is_apart |= plan.buffers[buffer].is_shared; });
    return is_apart;
  };
  // These are held to the end in any case.
  std::unordered_set<int> results;
  if (crosses)
    plan.statements.back().for_each_buffer([&](int index, bool) { results.insert(index); });

  std::vector<Statement> statements;
  for (auto begin = plan.statements.begin(); begin != plan.statements.end();) {
    auto end = std::max(std::find_if(begin, plan.statements.end(), ends_run), begin + 1);
    std::span run(std::exchange(begin, end), end);
    if (run.size() < kShortestRun) {
      std::ranges::move(run, std::back_inserter(statements));
      continue;
    }
    if (crosses) defer_leaves(run, plan, options);
    const DependencyGraph dependencies(run);
    Batcher batcher(plan, options, results, statements);
    for (size_t k = 0; k < run.size(); ++k)
      batcher.add(std::move(run[k]), dependencies.predecessors(k));
  }
  plan.statements = std::move(statements);
}

} // namespace hotpass
