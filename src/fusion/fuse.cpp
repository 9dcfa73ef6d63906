#include <unordered_set>

#include "fusion/dependencies.h"
#include "fusion/reasons.h"

namespace hotpass {
namespace {

/// How many statements apart two kernels may be and still fuse. It keeps the search linear in the
/// size of the graph, and buffers from being held for long.
constexpr size_t kReach = 64;

class Fusion {
public:
  Fusion(Plan& plan, const Options& options)
      : plan_(plan), options_(options), dependencies_(plan.statements), seen_(plan.buffers.size()) {
  }

  /// Appends a statement, and merges it with earlier ones for as long as that saves memory traffic.
  void add(Statement statement, int position) {
    // Views of a shared buffer go by other names, so a write to it could overtake their readers.
    statement.for_each_buffer([&](int buffer, bool is_written) {
      const Buffer& b = plan_.buffers[buffer];
      statement.is_barrier |=
          is_written && b.is_shared && b.source == Buffer::given && statement.node == nullptr;
    });
    bool is_barrier = statement.is_barrier;
    groups.push_back(std::make_unique<Group>(std::move(statement), position));
    if (is_barrier) floor_ = groups.size();
    std::optional<size_t> current = groups.size() - 1;
    while (current && !is_barrier && groups[*current]->is_kernel()) current = merge_best(*current);
  }

  std::vector<std::unique_ptr<Group>> groups;

private:
  /// Merges the group at `current` with its best partner, and returns where it then is.
  std::optional<size_t> merge_best(size_t current) {
    struct Candidate {
      size_t first, second;
      Group::Match match;
    };
    std::vector<Candidate> candidates;
    const Target& target = options_.target(groups[current]->first().device);
    ++search_;
    for (const Group::Use& use : groups[current]->uses()) seen_[use.buffer] = search_;
    auto is_shared = [&](const Group::Use& use) { return seen_[use.buffer] == search_; };
    for (size_t other = groups.size();
         other-- > std::max(floor_, current - std::min(current, kReach));) {
      if (other == current || !groups[other]->is_kernel() ||
          std::ranges::none_of(groups[other]->uses(), is_shared))
        continue;
      auto [first, second] = std::minmax({other, current});
      if (auto match = groups[first]->match(*groups[second], plan_, target))
        candidates.push_back({first, second, *match});
    }
    std::stable_sort(candidates.begin(), candidates.end(),
                     [](auto& a, auto& b) { return a.match.saving > b.match.saving; });
    for (const Candidate& candidate : candidates) {
      if (auto position = merge(candidate.first, candidate.second, candidate.match.level))
        return position;
    }
    return std::nullopt;
  }

  /// Brings two groups together, unless something between them must follow the first and precede
  /// the second. What must follow the first moves behind both.
  std::optional<size_t> merge(size_t first, size_t second, Level level) {
    StatementSet moving(dependencies_);
    StatementSet followers(dependencies_);
    std::unordered_set<const Group*> follows;
    moving.add(groups[first]->positions());
    for (size_t k = first + 1; k < second; ++k) {
      if (!moving.is_tied_to(groups[k]->positions())) continue;
      moving.add(groups[k]->positions());
      followers.add(groups[k]->positions());
      follows.insert(groups[k].get());
    }
    if (followers.is_tied_to(groups[second]->positions())) return std::nullopt;

    // Followers that fell behind all the rest would keep what they read in memory for longer. So
    // only what the second needs overtakes them.
    StatementSet needed(dependencies_);
    needed.add(groups[second]->positions());
    for (size_t k = second; !follows.empty() && --k > first;) {
      if (needed.is_tied_to(groups[k]->positions())) {
        needed.add(groups[k]->positions());
      } else {
        follows.insert(groups[k].get());
      }
    }

    groups[first]->absorb(std::move(*groups[second]), level);
    auto begin = groups.begin() + static_cast<ptrdiff_t>(first);
    auto end = groups.erase(groups.begin() + static_cast<ptrdiff_t>(second));
    auto behind = std::stable_partition(
        begin + 1, end, [&](auto& group) { return !follows.contains(group.get()); });
    return std::rotate(begin, begin + 1, behind) - groups.begin();
  }

  const Plan& plan_;
  const Options& options_;
  const DependencyGraph dependencies_;
  size_t floor_ = 0; ///< The first group after the last barrier.
  size_t search_ = 0;
  std::vector<size_t> seen_; ///< For each buffer, the last search whose group uses it.
};

} // namespace

void fuse(Plan& plan, const Options& options) {
  Fusion fusion(plan, options);
  for (int k = 0; k < std::ssize(plan.statements); ++k)
    fusion.add(std::move(plan.statements[k]), k);
  std::vector<std::string_view> reasons = reasons_apart(fusion.groups, plan, options);

  // From the end, so that it is known which buffers a later statement reads.
  plan.statements.clear();
  std::vector<bool> is_read(plan.buffers.size());
  for (auto group = fusion.groups.rbegin(); group != fusion.groups.rend(); ++group) {
    Statement statement = std::move(**group).merge([&](int buffer) {
      return is_read[buffer] || plan.buffers[buffer].source == Buffer::given;
    });
    statement.apart = reasons[fusion.groups.rend() - group - 1];
    statement.for_each_buffer(
        [&](int buffer, bool is_written) { is_read[buffer] = is_read[buffer] || !is_written; });
    if (statement.node != nullptr || !statement.kernel.code.empty())
      plan.statements.push_back(std::move(statement));
  }
  std::reverse(plan.statements.begin(), plan.statements.end());
}

} // namespace hotpass
