// The recurrence on tensor cores. Forward is two kernels, and backward, which keeps nothing of
// forward's, is three:
//
//     prepare ─ sweep (outputs)
//     prepare ─ sweep (states, and their gradients) ─ gradients

#include "cuda/arch/sources.h"
#include "templates/recurrence/recurrence.h"

namespace hotpass::recurrence {
namespace {

using cuda::TensorMap;
#include "templates/recurrence/layout.cuh"

constexpr std::string_view kLayoutText =
#include "templates/recurrence/layout.cuh.inc"
    ;
constexpr std::string_view kTilesText =
#include "templates/recurrence/tiles.cuh.inc"
    ;
constexpr std::string_view kAmpereText =
#include "templates/recurrence/ampere.cuh.inc"
    ;
constexpr std::string_view kHopperText =
#include "templates/recurrence/hopper.cuh.inc"
    ;
constexpr std::string_view kPrepareText =
#include "templates/recurrence/prepare.cuh.inc"
    ;
constexpr std::string_view kSweepText =
#include "templates/recurrence/sweep.cuh.inc"
    ;
constexpr std::string_view kGradientsText =
#include "templates/recurrence/gradients.cuh.inc"
    ;

/// A warp keeps 16 columns of the state in its registers.
constexpr int kWidestKey = 256;
/// For `wgmma`, it keeps a rounded copy of them too.
constexpr int kWidestKeyOnWgmma = 128;
/// More would leave too few blocks.
constexpr int kMostSummedHeads = 8;

// The shared memory of each kernel. The kernels assert that it is enough.
constexpr int kKib = 1024, kTileBytes = 8 * kKib;
int keys_bytes(const Variant& variant) { return 2 * kTileBytes * variant.key_slices(); }
int prepare_bytes(const Variant& variant) { return keys_bytes(variant) + 16 * kKib; }
int sweep_bytes(const Variant& variant, int stages) {
  return kKib + kTileBytes + stages * (keys_bytes(variant) + kTileBytes + 12 * kKib);
}
int gradients_bytes(int stages) { return (2 + 5 * stages) * kTileBytes + 5 * kKib; }

class TensorCoreKernels : public Kernels {
public:
  TensorCoreKernels(const Variant& variant, bool is_backward, Device device, const Target& target)
      : variant_(variant), is_backward_(is_backward), device_(device),
        multiprocessors_(target.processors),
        uses_wgmma_(target.has_wgmma() && variant.key_width <= kWidestKeyOnWgmma),
        sweep_stages_(sweep_bytes(variant, 2) <= target.shared_bytes() ? 2 : 1),
        // Two blocks on a multiprocessor hide more than a second stage does.
        gradient_stages_(2 * gradients_bytes(2) <= target.shared_bytes() ? 2 : 1) {
    add("prepare", prepare_bytes(variant), "", kPrepareText);
    add(is_backward ? "sweeps_backward" : "sweep", sweep_bytes(variant, 1),
        str("constexpr bool kHasOneStage = ", sweep_stages_ == 1, ", kIsBackward = ", is_backward,
            ";\n"),
        kSweepText);
    if (!is_backward) return;
    add("gradients", gradients_bytes(gradient_stages_),
        str("constexpr int kStages = ", gradient_stages_,
            ", kSummedHeads = ", variant.summed_heads(), ";\n"),
        kGradientsText);
  }

  /// See `Chunk` in tiles.cuh.
  size_t workspace_bytes(const Problem& problem) const override {
    const size_t state =
        sizeof(Square) * divide_up(variant_.key_width, 16) * divide_up(variant_.value_width, 16);
    const size_t update = sizeof(uint16_t) * kChunk * variant_.value_width;
    return chunks(problem) * (sizeof(Prepared) + (is_backward_ ? 2 * state + update : 0));
  }

  void launch(const Problem& problem, Queue& queue) const override {
    HOTPASS_CHECK(std::max<int64_t>(chunks(problem), problem.length) < int64_t{1} << 28,
                  "a recurrence cannot take ", problem.batch, " rows of ", problem.length,
                  " tokens");
    const bool has_tokens = problem.length > 0;
    if (has_tokens) {
      queue.submit(kernel_call(queue.function(0), chunks(problem), kThreads,
                               prepare_bytes(variant_), problem));
    }
    const int64_t blocks = problem.batch * problem.heads * divide_up(variant_.value_width, kSlice) *
                           (is_backward_ ? 2 : 1);
    SweepArguments sweep;
    std::memset(&sweep, 0, sizeof sweep); // CUDA graphs compare arguments, with their padding.
    sweep.problem = problem;
    // A block that has a multiprocessor to itself can load further ahead.
    sweep.stages = uses_wgmma_ && blocks <= multiprocessors_ ? kMostStages : sweep_stages_;
    if (uses_wgmma_ && has_tokens) map_tensors(sweep, queue);
    queue.submit(kernel_call(queue.function(1), blocks, kThreads,
                             sweep_bytes(variant_, sweep.stages), sweep));
    if (has_tokens && is_backward_) {
      queue.submit(kernel_call(queue.function(2),
                               chunks(problem) / variant_.summed_heads() * variant_.key_slices(),
                               kThreads, gradients_bytes(gradient_stages_), problem));
    }
  }

private:
  static int64_t chunks(const Problem& problem) {
    return problem.batch * problem.heads * divide_up(problem.length, kChunk);
  }

  void map_tensors(SweepArguments& sweep, Queue& queue) const {
    const Problem& problem = sweep.problem;
    auto map = [&](const Heads& x, int64_t width, int64_t heads) {
      // An axis of size 1 may have any stride, but TMA wants a multiple of 16 bytes.
      auto bytes = [&](int64_t size, int64_t stride) { return 2 * (size == 1 ? width : stride); };
      return queue.map_tensor({x.data,
                               {width, problem.length, heads, problem.batch},
                               {bytes(problem.length, x.token_stride), bytes(heads, x.head_stride),
                                bytes(problem.batch, x.batch_stride)},
                               kChunk});
    };
    sweep.q = map(problem.q, variant_.key_width, problem.heads / variant_.group);
    sweep.k = map(problem.k, variant_.key_width, problem.heads / variant_.group);
    sweep.v = map(problem.v, variant_.value_width, problem.heads);
    if (is_backward_) sweep.d_out = map(problem.out, variant_.value_width, problem.heads);
  }

  void add(std::string_view kernel, int shared_bytes, std::string_view constants,
           std::string_view body) {
    const std::string name = str("hotpass_recurrence_", kernel);
    const auto keys = static_cast<int>(16 * divide_up(variant_.key_width, 16));
    std::string text = str("#define KERNEL_NAME ", name, '\n',
                           uses_wgmma_ ? cuda::hopper_source(variant_.element, {kChunk, keys})
                                       : cuda::warp_source(variant_.element),
                           "namespace recurrence {\nconstexpr int kSharedBytes = ", shared_bytes,
                           ";\n", constants, variant_.source(), kLayoutText, kTilesText,
                           uses_wgmma_ ? kHopperText : kAmpereText, body, "}\n");
    routines.push_back(
        std::make_shared<const Routine>(Routine{name, std::move(text), device_, true}));
  }

  Variant variant_;
  bool is_backward_;
  Device device_;
  int multiprocessors_;
  bool uses_wgmma_;
  int sweep_stages_, gradient_stages_;
};

} // namespace

int Variant::summed_heads() const {
  // The delta rule has no registers to spare for the sums.
  int count = uses_tensor_cores() && !is_delta_rule ? kMostSummedHeads : 1;
  while (group % count != 0) --count;
  return count;
}

int Variant::key_slices() const {
  return uses_tensor_cores() ? static_cast<int>(divide_up(key_width, kSlice)) : 1;
}

bool suits_tensor_cores(const Variant& variant, const Target& target) {
  return target.cuda && target.has_mma_sync() && is_half(variant.element) &&
         variant.key_width % 8 == 0 && variant.value_width % 8 == 0 &&
         variant.key_width <= kWidestKey;
}

std::unique_ptr<Kernels> tensor_core_kernels(const Variant& variant, bool is_backward,
                                             Device device, const Target& target) {
  return std::make_unique<TensorCoreKernels>(variant, is_backward, device, target);
}

} // namespace hotpass::recurrence
