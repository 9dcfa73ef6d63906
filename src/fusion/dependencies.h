#pragma once

#include <unordered_set>

#include "fusion/plan.h"

namespace hotpass {

/// Which statements of a sequence must keep their order. Every pass that moves statements asks
/// this graph. Statements go by their positions in the sequence as it was when the graph was built.
///
/// One depends on another if it reads what that writes, overwrites what that reads or writes, or
/// draws from torch's generator after it. Barriers have no edges: nothing is moved across one.
class DependencyGraph {
public:
  explicit DependencyGraph(std::span<Statement> statements);

  /// Those that it depends on directly.
  const std::vector<int>& predecessors(size_t statement) const { return predecessors_[statement]; }

private:
  std::vector<std::vector<int>> predecessors_;
};

/// A growing set of statements that move together. Taking in each statement that it `is_tied_to`,
/// in either direction, gives all that must follow it or all that must precede it.
class StatementSet {
public:
  explicit StatementSet(const DependencyGraph& graph) : graph_(graph) {}

  void add(std::span<const int> statements);
  /// Whether there is an edge between one of `statements` and the set.
  bool is_tied_to(std::span<const int> statements) const;

private:
  const DependencyGraph& graph_;
  std::unordered_set<int> members_, predecessors_;
};

} // namespace hotpass
