#pragma once

#include <map>
#include <set>

#include "ir/type.h"

namespace hotpass {

/// What the compiler knows of one device.
struct Target {
  /// Whether its kernels are CUDA. Tests set this for the CPU, and run them on emulated warps.
  bool cuda = false;
  int capability = 0;    ///< Of a GPU: 90 for sm_90.
  int processors = 1;    ///< Multiprocessors of a GPU, or threads of a CPU.
  int vector_bytes = 16; ///< Of a CPU's registers.
  int cache_bytes = 0;   ///< Of a GPU's L2 cache; 0 if it is not known.

  /// The shared memory that one block may ask for.
  int shared_bytes() const;
  /// Whether it has `mma.sync` on bfloat16, and `cp.async`: Ampere and all later cards.
  bool has_mma_sync() const { return capability >= 80; }
  /// Whether it has `wgmma` and TMA with it. Later cards have dropped `wgmma`.
  bool has_wgmma() const { return capability == 90; }
  /// Whether summing in f64 keeps up with its memory: any CPU, and the data-center GPUs.
  bool has_fast_f64() const { return !cuda || (capability % 10 == 0 && capability <= 100); }
  /// Whether its tensor cores multiply float8: Ada, Hopper and all later cards.
  bool has_float8() const { return capability >= 89; }
  bool has_vector_atomics() const { return capability >= 90; }
};

/// What can be turned off, besides the optional passes.
enum class Optimization : uint8_t {
  written_attention,   ///< Finding attention that is written out as matmuls around a softmax.
  horizontal_fusion,   ///< One launch for kernels that differ only in their buffers.
  cross_layer_fusion,  ///< Moving kernels past other layers' work for that.
  cuda_graphs,         ///< Replaying runs of short kernels.
  reservations,        ///< Taking the memory for huge results at the start of forward.
  attention_libraries, ///< Timing cuDNN and ATen's flash kernel against our attention.
  grouped_gemm_kernel, ///< Our grouped GEMM for Hopper.
  dense_gemm_kernel,   ///< Our dense GEMM for Hopper.
  gemm_library,        ///< cuBLASLt for the GEMMs that ours can run.
};

struct Options {
  std::map<int, Target> targets; ///< By `Device::cuda`.
  bool deterministic = false;    ///< No sum may depend on the order in which threads run.
  bool verify = false;           ///< Verify the graph after each pass.
  bool float8 = false;           ///< Run the GEMMs that gain by it in float8.
  /// Whether torch converts a number beyond the range of f8e4m3 to NaN. Later releases saturate.
  bool float8_overflows = false;
  /// Whether a GPU's float32 matmuls will run in TF32. It guides choices, and permits nothing.
  bool expects_tf32 = false;
  std::set<Optimization> skipped;
  std::set<std::string, std::less<>> skipped_passes; ///< See `skip`, which checks their names.

  bool uses(Optimization optimization) const { return !skipped.contains(optimization); }

  const Target& target(Device device) const {
    auto found = targets.find(device.cuda);
    HOTPASS_CHECK(found != targets.end(), "there is no device ", device);
    return found->second;
  }
};

} // namespace hotpass
