#include <atomic>

#include "templates/attention/cpu/blocks.h"

namespace hotpass {
namespace cpu {
namespace {

class CpuAttention : public AttentionKernels {
public:
  CpuAttention(const AttentionVariant& variant, const Target& target)
      : is_backward_(variant.is_backward) {
    HOTPASS_CHECK(variant.element == DType::f32, "attention on a CPU needs float32");
    scalars = variant.hooks.sums;
    auto compile = [&](const std::optional<Kernel>& hook, std::string_view name, bool is_backward) {
      return hook ? std::optional(TileHook(*hook, name, is_backward, variant, target, *this))
                  : std::nullopt;
    };
    mask_mod_ = compile(variant.hooks.mask_mod, "mask_mod", false);
    score_mod_ = compile(variant.hooks.score_mod, "score_mod", false);
    score_mod_backward_ = compile(variant.hooks.score_mod_backward, "score_mod_backward", true);
  }

  void launch(const AttentionProblem& problem, Queue& queue) const override {
    std::atomic<const Failure*> failure = nullptr;
    auto bound = [&](const std::optional<TileHook>& hook) -> BoundHooks::Hook {
      if (!hook) return {};
      return [&, entry = reinterpret_cast<Entry>(queue.function(hook->routine))](
                 const TileExtent& extent, std::span<void* const> tiles) {
        if (const Failure* failed = hook->run(problem, extent, tiles, entry)) failure = failed;
      };
    };
    std::deque<SharedSums> sums;
    for (size_t k = 0; k < problem.sums.size(); ++k)
      sums.emplace_back(static_cast<float*>(problem.sums[k].data), problem.scalars[k]);
    attend(problem, {bound(mask_mod_), bound(score_mod_), bound(score_mod_backward_), sums},
           is_backward_, queue.parallel_for());
    if (failure != nullptr) failure.load()->raise();
    for (SharedSums& each : sums) each.finish();
  }

private:
  bool is_backward_;
  std::optional<TileHook> mask_mod_, score_mod_, score_mod_backward_;
};

} // namespace
} // namespace cpu

std::unique_ptr<AttentionKernels> cpu_attention(const AttentionVariant& variant,
                                                const Target& target) {
  return std::make_unique<cpu::CpuAttention>(variant, target);
}

} // namespace hotpass
