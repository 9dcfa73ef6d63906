#pragma once

#include <cstdint>

// What the two back ends' attention kernels take.

namespace hotpass {

/// The masks that depend on positions alone.
struct AttentionBand {
  bool causal;   ///< key <= query.
  bool windowed; ///< query - key < window.
};

/// A [batch, heads, rows, head_size] tensor, dense within a row. The strides are in elements.
/// On a GPU they are multiples of 8, and `data` is aligned to 16 bytes.
struct Heads {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
};

/// One call, forward or backward. A query that sees no key gives zeros, and zero gradients.
struct AttentionProblem {
  int64_t batch, query_heads;
  int64_t key_heads; ///< Divides `query_heads`: consecutive query heads share a key head.
  int64_t queries, keys, window;
  float scale;
  float dropout; ///< The probability of dropping a weight.
  Heads q, k, v, out, d_out, d_q, d_k, d_v;
  /// [batch, query_heads, queries]: the natural log of the sum of each row's exponentials. Forward
  /// writes it and backward reads it.
  float* lse;
  const uint8_t* key_mask; ///< [batch, keys] bools, true where a key is visible.
  /// [batch, queries] non-decreasing ids; a query sees the keys of its id. Needs queries == keys.
  const int32_t* documents;
  const int64_t* seed; ///< On the device.
  uint32_t stream_id;  ///< Distinguishes calls that share a seed.
  void* workspace;     ///< For backward on a GPU: `attention_workspace` bytes, aligned to 16.
};

} // namespace hotpass
