#pragma once

#include "ops/call.h"

namespace hotpass {

/// Attention that the user wrote out as two products around a softmax, found in a graph of torch's
/// operators together with its backward.
class WrittenAttention {
public:
  explicit WrittenAttention(const Graph& graph);
  ~WrittenAttention();

  /// If `node` is a product that gives the output of an attention or one of its gradients, and a
  /// kernel can do the same, puts the kernel's result in its place.
  bool replace(Decomposer& out, const Node& node);

  struct Match;

private:
  std::vector<std::unique_ptr<Match>> matches_;
  std::unordered_map<const Node*, Match*> products_;
};

} // namespace hotpass
