#include "templates/attention/cuda/passes.h"

namespace hotpass::cuda {
namespace {

/// A warp has registers for 16 rows of this many float32 results.
constexpr int kWidestResults = 256;
/// With `wgmma`, for this many if it takes only 32 columns at a time.
constexpr int kWidestNarrowResults = 320;

int rounded_up(int count, int unit) { return static_cast<int>(divide_up(count, unit)) * unit; }

class PassChooser {
public:
  PassChooser(const AttentionVariant& variant, const Target& target)
      : variant_(variant), limit_(target.shared_bytes()),
        qk_(rounded_up(static_cast<int>(variant.qk_width.hint()), 16)),
        value_(rounded_up(static_cast<int>(variant.value_width.hint()), 16)),
        widest_(std::max(qk_, value_)),
        has_wgmma_(target.has_wgmma() && is_half(variant.element) && widest_ <= kWidestResults),
        modifies_(variant.hooks.score_mod.has_value()) {}

  std::vector<AttentionPass> run() const {
    if (!variant_.is_backward) return {configured({.is_forward = true})};
    if (widest_ <= kWidestInOnePass && !variant_.is_deterministic)
      return {configured({.by_keys = true, .gives_q = true, .gives_k = true, .gives_v = true})};
    const AttentionPass by_queries = configured({.gives_q = true});
    if (qk_ + value_ <= (has_wgmma_ ? kWidestNarrowResults : kWidestResults))
      return {configured({.by_keys = true, .gives_k = true, .gives_v = true}), by_queries};
    return {configured({.by_keys = true, .gives_k = true}), by_queries,
            configured({.by_keys = true, .gives_v = true})};
  }

private:
  AttentionPass configured(AttentionPass pass) const {
    pass.has_wgmma = has_wgmma_;
    return has_wgmma_ ? for_wgmma(pass) : for_mma_sync(pass);
  }

  /// The float32 results that a thread holds from one iteration to the next.
  int accumulators(const AttentionPass& p) const {
    const bool gives_own = p.by_keys ? p.gives_k : p.gives_q;
    return ((gives_own ? qk_ : 0) + (p.is_forward || p.gives_v ? value_ : 0)) / 2;
  }

  int tile_bytes(int rows, int width) const {
    return rows * rounded_up(width, warp::kPanelColumns) * size_of(variant_.element);
  }

  static bool owns_values(const AttentionPass& p) { return p.gives_q || p.gives_k; }
  static bool adds_to_q(const AttentionPass& p) { return p.by_keys && p.gives_q; }

  AttentionPass for_wgmma(AttentionPass p) const {
    const bool has_hooks = modifies_ || variant_.hooks.mask_mod;
    // Random numbers need more registers than loading does.
    p.producer_registers = variant_.has_dropout || !p.by_keys ? 40 : 24;
    p.keeps_queries = p.is_forward && qk_ <= (has_hooks ? 64 : 128);
    const bool has_room = accumulators(p) <= (modifies_ && !p.is_forward ? 32 : 64) &&
                          (!adds_to_q(p) || (widest_ <= 64 && !modifies_));
    p.columns = has_room ? 128 : 2 * accumulators(p) > kWidestResults ? 32 : 64;
    for (; p.columns >= 32; p.columns /= 2) {
      p.query_part_columns = p.columns == 128 ? qk_ : qk_ > 64 ? 64 : 32;
      for (const auto& [qk_stages, value_stages, panels] :
           {std::array{4, 4, 2}, {3, 3, 2}, {3, 2, 2}, {2, 2, 2}, {3, 2, 1}, {2, 2, 1}}) {
        p.qk_stages = qk_stages;
        p.value_stages = value_stages;
        p.staging_panels = panels;
        p.shared_bytes = hopper::kSharedBytes;
        if (shared_bytes(p) <= limit_) return p;
      }
    }
    fail<InternalError>("no tile of attention fits the shared memory");
  }

  AttentionPass for_mma_sync(AttentionPass p) const {
    p.slices = 2 * accumulators(p) > kWidestResults ? 2 : 1;
    const bool is_float32 = variant_.element == DType::f32;
    const bool is_light = p.is_forward && !modifies_ && !is_float32;
    p.strips = is_light && widest_ <= 128 ? 2 : 1;
    // Narrow heads leave room for several small blocks on a multiprocessor.
    const bool is_narrow = widest_ <= 64;
    const int most_rows = p.is_forward ? 64 * p.strips : is_narrow ? 64 : 128 / p.slices;
    for (const auto& [rows, columns, stages] : {std::array{128, 64, 2},
                                                {64, 64, 2},
                                                {64, 32, 2},
                                                {64, 32, 1},
                                                {32, 32, 1},
                                                {16, 32, 1}}) {
      p.rows = std::min(rows, most_rows);
      p.columns = is_light && is_narrow ? 2 * columns : columns;
      if (is_float32 && p.columns > 32) continue; // Its weights take twice the registers.
      p.qk_stages = p.value_stages = p.is_forward ? 1 : stages;
      p.slices = std::max(p.slices, 32 * p.strips / p.rows);
      const int parts = columns / warp::kWarpRows * static_cast<int>(divide_up(qk_, 64));
      p.query_part_columns = parts >= p.threads() / 32 ? 64 : 32;
      p.shared_bytes = shared_bytes(p);
      if (p.shared_bytes <= limit_) return p;
    }
    fail<InternalError>("no tile of attention fits the shared memory");
  }

  /// A bound on the size of the kernel's `Shared`, which checks it.
  int shared_bytes(const AttentionPass& p) const {
    constexpr int kAlignment = 1024, kSlack = 96;
    const int smallest = tile_bytes(8, 8);
    auto sliced = [&](int width) { return rounded_up(width, p.slices * warp::kPanelColumns); };
    const int bits = rounded_up(p.rows, 32) * p.columns / 8,
              per_query = p.by_keys ? 4 * p.columns : 0;
    const int score_note = bits + per_query * (modifies_ ? 2 : 1) + kSlack;
    const int value_note = (variant_.has_dropout ? bits : 0) + per_query + kSlack;
    const int exchange =
        adds_to_q(p) ? tile_bytes(p.rows, p.columns) * (p.has_wgmma ? 2 : 1) : smallest;
    const int staging =
        p.has_wgmma ? tile_bytes(p.rows, p.staging_panels * warp::kPanelColumns) : 0;
    const int own_values = owns_values(p) ? tile_bytes(p.rows, value_) : smallest;
    const int total = tile_bytes(p.rows, qk_) + staging +
                      (p.is_forward && !p.has_wgmma ? 0 : own_values + exchange) +
                      p.qk_stages * (tile_bytes(p.columns, sliced(qk_)) + score_note) +
                      p.value_stages * (tile_bytes(p.columns, sliced(value_)) + value_note);
    return rounded_up(total + (p.has_wgmma ? 256 : 0), kAlignment);
  }

  const AttentionVariant& variant_;
  int limit_;
  int qk_, value_, widest_;
  bool has_wgmma_, modifies_;
};

} // namespace

std::vector<AttentionPass> choose_passes(const AttentionVariant& variant, const Target& target) {
  return PassChooser(variant, target).run();
}

} // namespace hotpass::cuda
