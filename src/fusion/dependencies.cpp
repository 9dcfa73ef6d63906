#include "fusion/dependencies.h"

namespace hotpass {

DependencyGraph::DependencyGraph(std::span<Statement> statements)
    : predecessors_(statements.size()) {
  constexpr int kGenerator = -1; // As if it were a buffer.
  struct History {
    int writer = -1;
    std::vector<int> readers; ///< Since the writer.
  };
  std::unordered_map<int, History> histories;
  for (int k = 0; k < std::ssize(statements); ++k) {
    std::vector<int>& found = predecessors_[k];
    auto use = [&](int buffer, bool is_written) {
      History& history = histories[buffer];
      found.push_back(history.writer);
      if (!is_written) return history.readers.push_back(k);
      found.insert(found.end(), history.readers.begin(), history.readers.end());
      history = {k, {}};
    };
    statements[k].for_each_buffer(use);
    if (statements[k].node != nullptr && statements[k].node->marks.random) use(kGenerator, true);
    std::erase_if(found, [&](int other) { return other < 0 || other == k; });
    std::ranges::sort(found);
    found.erase(std::unique(found.begin(), found.end()), found.end());
  }
}

void StatementSet::add(std::span<const int> statements) {
  for (int statement : statements) {
    members_.insert(statement);
    const std::vector<int>& before = graph_.predecessors(statement);
    predecessors_.insert(before.begin(), before.end());
  }
}

bool StatementSet::is_tied_to(std::span<const int> statements) const {
  return std::ranges::any_of(statements, [&](int statement) {
    return predecessors_.contains(statement) ||
           std::ranges::any_of(graph_.predecessors(statement),
                               [&](int other) { return members_.contains(other); });
  });
}

} // namespace hotpass
