// What the host passes to every kernel of a recurrence. Both sides include this file.

/// A tensor of [batch, tokens, heads, features], with dense features. Strides count elements.
struct Heads {
  void* data;
  long long batch_stride, token_stride, head_stride;
};

struct Problem {
  Heads q, k, v;
  Heads out;                     ///< In backward, its gradient.
  const float *log_decay, *beta; ///< [batch, tokens, heads].
  const float* initial;          ///< [batch, heads, key width, value width], or null for zeros.
  float* final;                  ///< Likewise, or null. In backward, its gradient.

  // The results of backward. Generated kernels finish them, and fuse that with what follows.
  Heads d_q, d_k;   ///< With one head for every `Variant::summed_heads` heads of v.
  Heads d_residual; ///< The gradient of v, before it is multiplied by beta.
  /// [key slices, batch, tokens, heads]. The gradient of beta lacks the term `d_residual . v`.
  float *d_log_decay, *d_beta;
  float* d_initial; ///< Or null.

  char* workspace;
  long long batch, length, heads;
};
