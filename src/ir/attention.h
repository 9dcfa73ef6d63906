#pragma once

#include <cstdint>

namespace hotpass {

/// The positions of the arguments of `attention`. `attention_backward` has three more, and
/// three `places` if its gradients share one result.
struct AttentionArgument {
  // clang-format off
  enum : uint8_t { q, k, v, mask, dropout, causal, scale, window, key_mask, documents, seed, stream,
                   count, gradient = count, out, lse, places };
  // clang-format on
};

} // namespace hotpass
