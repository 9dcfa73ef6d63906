#pragma once

#include "templates/attention/gradients.h"

// The three ways to run an attention. Each adds nodes that compute what the dense nodes stand for.

namespace hotpass {

/// One attention, with all that has been found out about it.
struct Attention {
  struct Backward {
    const Node* node;
    Tensor gradient, d_lse, d_modified;
    ScoreGradients uses;
  };

  const Node& node;
  AttentionInputs inputs;
  ScoreFunction function;
  std::vector<Backward> backwards;
  bool uses_lse = false, uses_peaks = false; ///< Other than for backward.
  /// How many query heads share each head of `k` and `v`, which are then those of `inputs` without
  /// their repeats.
  Expr group = 1;
  Tensor k, v;
};

struct ForwardResults {
  Tensor out, lse, peaks; ///< The last two may be null if they are not used.
};

struct BackwardResults {
  Tensor d_q, d_k, d_v;
  Tensor d_modified;        ///< Null if `sums` and the above are all that is needed of it.
  std::vector<Tensor> sums; ///< Like `ScoreGradients::sums`.
  /// Whether `d_q` and `d_k` are the results of `ScoreGradients::scores_backward`, if there is one.
  bool has_followed_scores = true;
};

class AttentionExecutor {
public:
  virtual ~AttentionExecutor() = default;
  /// Whether it takes `Attention::k` and `v`, and sums their gradients over each group.
  virtual bool shares_heads() const = 0;
  virtual ForwardResults forward() = 0;
  virtual BackwardResults backward(const Attention::Backward& backward) = 0;
};

// Each gives null if it cannot run this attention.

/// Our kernels, with whatever is not built into them as regions.
std::unique_ptr<AttentionExecutor> by_our_kernel(const Attention& attention,
                                                 const Options& options);
/// One of ATen's kernels.
std::unique_ptr<AttentionExecutor> by_library(const Attention& attention, const Options& options);
/// Matmuls around a softmax, which hold the matrix of scores. They can run any.
std::unique_ptr<AttentionExecutor> by_matmuls(const Attention& attention);

/// Whether our kernels take these operands on their device.
bool has_attention_kernel(const AttentionInputs& inputs, const Options& options);
/// Whether attention that is written out is better left so.
bool prefers_matmuls(const AttentionInputs& inputs, const Options& options);
/// Whether ATen's kernel, if it takes the attention, is better than ours.
bool prefers_library(const AttentionInputs& inputs, const Options& options);

/// The gradients of `q` and `k` from that of their dot products, by two matmuls.
std::pair<Tensor, Tensor> pull_back_scores(Tensor d_scores, Tensor q, Tensor k);

} // namespace hotpass
