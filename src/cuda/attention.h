#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "cuda/blas.h"
#include "cuda/driver.h"

/// Flash attention for Hopper (sm_90a). Sizes and strides are arguments, so one compiled variant
/// serves every shape.
namespace hotpass::cuda {

/// What is compiled in. A key is visible to a query if it passes every mask that is switched on.
struct AttentionVariant {
  Element element; ///< f16 or bf16.
  int head_size;   ///< 64 or 128.
  bool causal;     ///< key <= query.
  bool windowed;   ///< query - key < window.
  bool key_mask;
  bool documents;
  bool dropout;

  bool operator==(const AttentionVariant&) const = default;
};

/// A [batch, heads, rows, head_size] tensor, dense within a row. `data` is aligned to 16 bytes, and
/// the strides are in elements and multiples of 8.
struct Heads {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
};

struct AttentionArguments {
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
  void* workspace;     ///< Backward only: `attention_workspace` bytes, aligned to 16.
};

/// The text to compile for sm_90a.
std::string attention_source(const AttentionVariant& variant, bool backward);

/// How many bytes of scratch memory backward needs. They need no initial value.
size_t attention_workspace(const AttentionVariant& variant, const AttentionArguments& arguments);

/// One direction of one variant. A query that sees no key gives zeros, and zero gradients.
class Attention {
public:
  /// `module` holds the compiled `attention_source(variant, backward)`.
  Attention(const AttentionVariant& variant, bool backward, const Module& module);

  /// The module's device must be current.
  void run(const AttentionArguments& arguments, Stream stream) const;

private:
  void run_forward(const AttentionArguments& arguments, Stream stream) const;
  void run_backward(const AttentionArguments& arguments, Stream stream) const;

  AttentionVariant variant_;
  bool backward_;
  int multiprocessors_;
  void* main_;
  void* prepare_ = nullptr;
  void* finish_ = nullptr;
};

} // namespace hotpass::cuda
