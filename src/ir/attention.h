#pragma once

#include <cstdint>

// The positions of the arguments of attention's nodes. docs/ir.md says what each means.

namespace hotpass {

// clang-format off
/// Attention as the program states it, with values that have the sizes of all the scores. The pass
/// `lower-attention` replaces these nodes.
struct DenseAttentionArgument {
  enum : uint8_t { q, k, v, mask, dropout, causal, scale, scores, modified, classes, sinks, is_flex,
                   seed, stream, count };
  enum Result : uint8_t { out, lse, peaks };
};

struct DenseAttentionBackwardArgument {
  enum : uint8_t { lse, gradient, d_lse, count };
  enum Result : uint8_t { d_q, d_k, d_v, d_modified };
};

/// Of `attention` and `attention_backward`, which our kernels run. After its fixed arguments,
/// backward has the zeroed tensors that it adds the gradients of captured tensors to.
struct AttentionArgument {
  enum : uint8_t { q, k, v, scale, lookback, lookahead, key_mask, document_starts, document_ends,
                   classes, mask_mod, score_mod, sinks, dropout, seed, stream, count,
                   gradient = count, out, lse, peaks, remainder, d_lse, gradient_scale, score_mod_backward,
                   places, backward_count };
};
// clang-format on

/// `classes` has one of these for each square of `kTileClassSize` queries and keys.
enum class TileClass : int8_t {
  empty,   ///< No score is visible.
  partial, ///< `mask_mod` decides.
  full,    ///< `mask_mod` is taken to hide nothing.
};
constexpr int64_t kTileClassSize = 128;

} // namespace hotpass
