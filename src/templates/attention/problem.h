#pragma once

#include "templates/attention/hooks.h"

// What attention's two back ends take.

namespace hotpass {

/// What is known when an attention is compiled.
struct AttentionVariant {
  bool is_backward;
  Device device;
  DType element;
  Expr queries, keys;
  Expr qk_width, value_width; ///< Constants on a GPU.
  bool has_key_mask, has_documents, has_classes, has_sinks, has_dropout;
  bool is_deterministic;
  AttentionHooks hooks;
};

/// A [batch, heads, rows, columns] tensor, dense within a row. The strides are in elements, and
/// zero along an axis that it is broadcast over.
struct Heads {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
};

/// One call, forward or backward, with the operands of the node. A query that sees no key gives
/// zeros, and zero gradients.
struct AttentionProblem {
  int64_t batch, query_heads;
  int64_t key_heads; ///< Divides `query_heads`: consecutive query heads share a key head.
  int64_t queries, keys, qk_width, value_width;
  int64_t lookback, lookahead; ///< Within the sum of the two lengths, either way.
  float scale, gradient_scale;
  double dropout; ///< The probability of dropping a weight.
  /// On a GPU their strides are multiples of 8, and they are aligned to 16 bytes.
  Heads q, k, v, out, remainder, d_out, d_q, d_k, d_v;
  Heads classes, sinks;
  float *lse, *peaks;
  const float* d_lse;
  const uint8_t* key_mask;
  const int32_t *document_starts, *document_ends;
  const int64_t* seed; ///< On the device.
  uint32_t stream_id;  ///< Distinguishes calls that share a seed.
  std::span<const TensorArgument> sums, captures;
  const int64_t* scalars; ///< The values of `AttentionKernels::scalars`.
  void* workspace;
};

/// The code for one variant.
class AttentionKernels {
public:
  virtual ~AttentionKernels() = default;
  virtual size_t workspace_bytes(const AttentionProblem&) const { return 0; }
  virtual void launch(const AttentionProblem& problem, Queue& queue) const = 0;

  std::vector<std::shared_ptr<const Routine>> routines;
  Shape scalars;
  /// Whether the kernels are made for this architecture and width, so that no library is timed.
  bool is_tuned = true;
};

std::unique_ptr<AttentionKernels> cpu_attention(const AttentionVariant& variant,
                                                const Target& target);
std::unique_ptr<AttentionKernels> cuda_attention(const AttentionVariant& variant,
                                                 const Target& target);

} // namespace hotpass
