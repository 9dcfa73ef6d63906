#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "cuda/driver/driver.h"
#include "cuda/libraries/cublaslt.h"
#include "templates/attention/problem.h"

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

/// The text to compile for sm_90a.
std::string attention_source(const AttentionVariant& variant, bool backward);

/// How many bytes of scratch memory backward needs. They need no initial value.
size_t attention_workspace(const AttentionVariant& variant, const AttentionProblem& arguments);

/// One direction of one variant.
class Attention {
public:
  /// `module` holds the compiled `attention_source(variant, backward)`.
  Attention(const AttentionVariant& variant, bool backward, const Module& module);

  /// The kernels to launch, in order. Their number follows from the sizes.
  std::vector<KernelCall> calls(const AttentionProblem& arguments) const;

private:
  KernelCall forward_call(const AttentionProblem& arguments) const;
  std::vector<KernelCall> backward_calls(const AttentionProblem& arguments) const;

  AttentionVariant variant_;
  bool backward_;
  int multiprocessors_;
  void* main_;
  void* prepare_ = nullptr;
  void* finish_ = nullptr;
};

} // namespace hotpass::cuda
