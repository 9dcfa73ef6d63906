#pragma once

// A linear recurrence over a matrix-valued state S of [key width, value width], for each head:
//
//     S[t] = a[t] S[t-1] + k[t] u[t]'          out[t] = S[t]' q[t]          a = exp(log_decay)
//
//     u[t] = beta[t] (v[t] - a[t] S[t-1]' k[t])     in the gated delta rule
//     u[t] = beta[t] v[t]                           in Mamba2, which lacks the correction
//
// A log decay of minus infinity forgets the state, which is how a packed document starts.
// docs/templates.md derives the form by chunks that all kernels here compute.

#include "templates/template.h"

namespace hotpass::recurrence {

#include "templates/recurrence/problem.cuh"

/// What `lower` makes of the operator and of its backward.
constexpr std::string_view kForwardCall = "template.recurrence";
constexpr std::string_view kBackwardCall = "template.recurrence_backward";

/// The positions of the arguments, which the operators and those calls share.
struct In {
  enum : uint8_t {
    q,
    k,
    v,
    log_decay,
    beta,
    initial,
    delta_rule,
    d_out, ///< This and the next only in backward.
    d_final,
    count,
  };
};

/// The positions of the calls' results. The last of each is left out if nothing reads it.
struct Out {
  enum Forward : uint8_t { out, final };
  /// `Problem` says how these differ from the operator's.
  enum Backward : uint8_t { d_q, d_k, d_residual, d_log_decay, d_beta, d_initial };
};

/// What is compiled into the kernels.
struct Variant {
  DType element; ///< Of q, k, v and the output: a 16-bit float for tensor cores, and else f32.
  int key_width, value_width;
  int group; ///< The heads that share one head of q and k.
  bool is_delta_rule;

  /// Of a call or an operator. Nothing if it is in float64, or its heads are symbolic or empty.
  static std::optional<Variant> of(const Node& call);

  /// These as constants of CUDA C++, and the declaration of `Problem`.
  std::string source() const;
  bool uses_tensor_cores() const { return is_half(element); }
  /// How many heads' gradients of q and k backward adds up itself.
  int summed_heads() const;
  /// In how many terms backward gives the gradients of the log decay and of beta.
  int key_slices() const;
};

/// Runs one call.
class Kernels {
public:
  virtual ~Kernels() = default;
  virtual size_t workspace_bytes(const Problem&) const { return 0; }
  virtual void launch(const Problem& problem, Queue& queue) const = 0;

  std::vector<std::shared_ptr<const Routine>> routines;
};

bool suits_tensor_cores(const Variant& variant, const Target& target);

std::unique_ptr<Kernels> tensor_core_kernels(const Variant& variant, bool is_backward,
                                             Device device, const Target& target);
/// In float32, for a CPU or for any GPU.
std::unique_ptr<Kernels> float32_kernels(const Variant& variant, bool is_backward, Device device,
                                         const Target& target);

/// An ordinary launch of a kernel that takes one structure.
template <class Arguments>
cuda::KernelCall kernel_call(void* function, int64_t blocks, unsigned threads,
                             unsigned shared_bytes, const Arguments& arguments) {
  cuda::KernelCall call = cuda::dependent_call(function, {static_cast<unsigned>(blocks)}, threads,
                                               shared_bytes, arguments);
  call.is_dependent_launch = false;
  return call;
}

Graph lower(const Graph& graph, const Options& options);

} // namespace hotpass::recurrence
