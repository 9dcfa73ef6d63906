#pragma once

#include "ir/graph.h"

namespace hotpass {

/// A dense or grouped matmul `y = x @ w` of forward, and the matmuls of backward that give its
/// gradients.
struct LinearLayer {
  struct Gradient {
    const Node* matmul;
    size_t tangent;    ///< Which of its factors is the gradient of `y`.
    bool is_of_weight; ///< Then the other factor is `x`, and else `w`.
  };

  const Node* forward;
  std::vector<Gradient> gradients;
  size_t siblings = 1; ///< How many layers read this `x`, this one included.
};

/// The linear layers inside a model. Left out are those whose results are scores, so that a small
/// error changes a choice or is not damped by any later layer: heads and routers. So are patch
/// embeddings. They are told by what reads them, since the graph has no names.
std::vector<LinearLayer> find_hidden_layers(const Graph& graph);

} // namespace hotpass
