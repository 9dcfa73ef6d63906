#pragma once

#include <unordered_set>

#include "fusion/plan.h"

namespace hotpass {

/// Statements that will be one kernel, or one statement that is not a kernel.
///
/// A kernel with no reduction is flat: one row of all its elements. It joins a kernel that has
/// reductions as that kernel's elements, its rows or its columns, whichever has its size.
class Group {
public:
  /// `position` is that of the statement in its `DependencyGraph`.
  Group(Statement statement, int position);

  const Statement& first() const { return members_.front().statement; }
  bool is_kernel() const { return first().node == nullptr; }

  const std::vector<int>& positions() const { return positions_; }

  struct Use {
    int buffer;
    bool is_written;
    Expr position; ///< In the group's row and column.
    Level level;
  };
  const std::vector<Use>& uses() const { return uses_; }

  /// How `later` can join this group, if it can, and how many bytes that saves.
  struct Match {
    Level level; ///< At which the flat one of the two runs.
    int64_t saving;
  };
  std::optional<Match> match(const Group& later, const Plan& plan, const Target& target) const;
  /// What keeps two kernels apart whatever they read and write. Empty if nothing does.
  std::string_view obstacle_to(const Group& other, const Target& target) const;
  void absorb(Group later, Level level);

  /// The one statement that does it all. It leaves out the stores to buffers that nobody else
  /// `needs`.
  Statement merge(const std::function<bool(int)>& needs) &&;

private:
  struct Member {
    Statement statement;
    bool is_flat;
    Level level;
  };

  bool is_flat() const { return !rowwise_ && !columnwise_; }
  /// Where a flat kernel is when it runs at `level` of this group.
  Expr flat_position(Level level) const;
  std::vector<Use> uses_within(const Group& host, Level level) const;

  std::vector<Member> members_;
  std::vector<int> positions_;
  std::vector<Use> uses_;
  Expr rows_, columns_;
  bool rowwise_, columnwise_, scans_rows_, scans_columns_, scatters_;
  bool in_place_ = false; ///< It overwrites what it reads, so it may read that only once.
  size_t length_;
};

} // namespace hotpass
