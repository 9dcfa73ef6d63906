// The recurrence on `mma.sync`. Forward is two kernels, and backward, which keeps nothing of
// forward's, is three:
//
//     prepare ─ sweep (outputs)
//     prepare ─ sweep (states, and their gradients) ─ gradients

#include "cuda/arch/sources.h"
#include "templates/recurrence/recurrence.h"

namespace hotpass::recurrence {
namespace {

#include "templates/recurrence/layout.cuh"

constexpr std::string_view kLayoutText =
#include "templates/recurrence/layout.cuh.inc"
    ;
constexpr std::string_view kTilesText =
#include "templates/recurrence/tiles.cuh.inc"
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
/// More would leave too few blocks.
constexpr int kMostSummedHeads = 8;

// The shared memory of each kernel, in KiB. The kernels assert that it is enough.
constexpr int kTileKib = 8;
int keys_kib(const Variant& variant) { return 2 * kTileKib * variant.key_slices(); }
int prepare_kib(const Variant& variant) { return keys_kib(variant) + 20; }
int stage_kib(const Variant& variant) { return keys_kib(variant) + kTileKib + 12; }
constexpr int kGradientsKib = 7 * kTileKib + 3;

class TensorCoreKernels : public Kernels {
public:
  TensorCoreKernels(const Variant& variant, bool is_backward, Device device, const Target& target)
      : variant_(variant), is_backward_(is_backward), device_(device) {
    const int stages = 2 * stage_kib(variant) << 10 <= target.shared_bytes() ? 2 : 1;
    add("prepare", prepare_kib(variant), "", kPrepareText);
    add(is_backward ? "sweeps_backward" : "sweep", stages * stage_kib(variant),
        str("constexpr int kStages = ", stages, ";\nconstexpr bool kIsBackward = ", is_backward,
            ";\n"),
        kSweepText);
    if (!is_backward) return;
    add("gradients", kGradientsKib,
        str("constexpr int kSummedHeads = ", variant.summed_heads(), ";\n"), kGradientsText);
  }

  /// See `Chunk` in tiles.cuh.
  size_t workspace_bytes(const Problem& problem) const override {
    const size_t state =
        sizeof(Square) * divide_up(variant_.key_width, 16) * divide_up(variant_.value_width, 16);
    const size_t update = sizeof(uint16_t) * kChunk * variant_.value_width;
    return chunks(problem) * (sizeof(Prepared) + (is_backward_ ? 2 * state + update : 0));
  }

  void launch(const Problem& problem, Queue& queue) const override {
    const int64_t slices = problem.batch * problem.heads * divide_up(variant_.value_width, kSlice);
    const int64_t blocks[] = {chunks(problem), is_backward_ ? 2 * slices : slices,
                              chunks(problem) / variant_.summed_heads() * variant_.key_slices()};
    for (size_t k = 0; k < routines.size(); ++k) {
      if (blocks[k] > 0)
        queue.submit(
            kernel_call(queue.function(k), blocks[k], kThreads, shared_bytes_[k], problem));
    }
  }

private:
  static int64_t chunks(const Problem& problem) {
    return problem.batch * problem.heads * divide_up(problem.length, kChunk);
  }

  void add(std::string_view kernel, int kib, std::string_view constants, std::string_view body) {
    const std::string name = str("hotpass_recurrence_", kernel);
    shared_bytes_.push_back(kib << 10);
    std::string text =
        str("#define KERNEL_NAME ", name, '\n', cuda::warp_source(variant_.element),
            "namespace recurrence {\nconstexpr int kSharedBytes = ", kib << 10, ";\n", constants,
            variant_.source(), kLayoutText, kTilesText, body, "}\n");
    routines.push_back(
        std::make_shared<const Routine>(Routine{name, std::move(text), device_, true}));
  }

  Variant variant_;
  bool is_backward_;
  Device device_;
  std::vector<unsigned> shared_bytes_;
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
