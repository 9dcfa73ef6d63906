#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "templates/attention/problem.h"
#include "templates/launcher.h"

/// Flash attention for Hopper (sm_90a). Sizes and strides are arguments, so one compiled variant
/// serves every shape.
namespace hotpass::cuda {

/// What is compiled in. A key is visible to a query if it passes every mask that is switched on.
struct AttentionVariant {
  DType element; ///< f16 or bf16.
  int head_size; ///< 64 or 128.
  bool causal;   ///< key <= query.
  bool windowed; ///< query - key < window.
  bool key_mask;
  bool documents;
  bool dropout;

  bool operator==(const AttentionVariant&) const = default;
};

/// The main kernel and, for backward, those before and after it.
std::vector<Routine> attention_routines(const AttentionVariant& variant, bool backward,
                                        Device device);

/// How many bytes of scratch memory backward needs. They need no initial value.
size_t attention_workspace(const AttentionVariant& variant, const AttentionProblem& arguments);

void launch_attention(const AttentionVariant& variant, bool backward,
                      const AttentionProblem& arguments, int multiprocessors, Queue& queue);

} // namespace hotpass::cuda
