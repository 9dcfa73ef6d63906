#pragma once

#include "ops/call.h"

namespace hotpass {

/// Attention that the user wrote out as two matmuls around a softmax, found in a graph of torch's
/// operators together with its backward. Whatever is done to the scores in between is decomposed as
/// usual, and left for `lower-attention` to move into the kernel.
class WrittenAttention {
public:
  explicit WrittenAttention(const Graph& graph);
  ~WrittenAttention();

  /// If `node` gives the output of an attention or one of its gradients, and a kernel can do the
  /// same, puts a result of the `dense_attention` nodes in its place.
  bool replace(Decomposer& out, const Node& node);

private:
  class Found;
  std::vector<std::unique_ptr<Found>> found_;
  std::unordered_map<const Node*, Found*> exits_;
};

} // namespace hotpass
