#pragma once

#include "ir/builder.h"

namespace hotpass {

/// Builds a new graph from an old one, and remembers what stands for each old value.
class Rewriter : public Builder {
public:
  Rewriter(const Graph& from, Graph& to) : Builder(to), mapped_(from) {}

  /// What stands for `old`; null if nothing does yet.
  Value*& operator[](const Value* old) { return mapped_[old]; }

  std::vector<Value*> operands_of(const Node& old) {
    std::vector<Value*> operands;
    operands.reserve(old.operands.size());
    for (const Value* operand : old.operands) operands.push_back(mapped_[operand]);
    return operands;
  }

  void replace(const Node& old, const std::vector<Value*>& results) {
    for (size_t k = 0; k < results.size(); ++k) mapped_[&old.results[k]] = results[k];
  }

  /// Carries `old` over to the new graph.
  void keep(const Node& old) { replace(old, copy(old, operands_of(old))); }

private:
  PerValue<Value*> mapped_;
};

/// Rebuilds `graph`. `visit(rewriter, node)` returns whether it has dealt with the node; the other
/// nodes are kept.
template <class Visit> Graph rewrite(const Graph& graph, const Visit& visit) {
  Graph result(graph.name);
  Rewriter rewriter(graph, result);
  for (const auto& node : graph.nodes()) {
    rewriter.continue_from(*node);
    if (!visit(rewriter, *node)) rewriter.keep(*node);
  }
  return result;
}

} // namespace hotpass
