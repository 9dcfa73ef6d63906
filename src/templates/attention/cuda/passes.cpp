#include "templates/attention/cuda/passes.h"

namespace hotpass::cuda {
namespace {

/// A warp has registers for 16 rows of this many float32 results.
constexpr int kWidestResults = 256;
/// With `wgmma`, for this many if it takes only 32 columns at a time.
constexpr int kWidestNarrowResults = 320;

int rounded_up(int count, int unit) { return static_cast<int>(divide_up(count, unit)) * unit; }

/// Half a panel or whole panels, unless it is the whole width.
int slice_of(int width, int slices) {
  const int least = static_cast<int>(divide_up(width, slices)), half = warp::kPanelColumns / 2;
  return slices == 1 ? width : rounded_up(least, least <= half ? half : warp::kPanelColumns);
}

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
    std::vector<AttentionPass> passes = division_of_work();
    for (AttentionPass& pass : passes) {
      pass.has_wgmma = has_wgmma_;
      pass.follows_pass = &pass != &passes.front();
      pass.precedes_pass = &pass != &passes.back();
      pass = has_wgmma_ ? for_wgmma(pass) : for_mma_sync(pass);
    }
    return passes;
  }

private:
  /// With `mma.sync`, two warps may share the registers' work on wide heads. That halves a tile's
  /// keys, and so doubles the atomic additions to the gradient of q, which `wgmma` would outrun.
  std::vector<AttentionPass> division_of_work() const {
    if (!variant_.is_backward) return {{.is_forward = true}};
    const int warps = !has_wgmma_ && is_half(variant_.element) ? 2 : 1;
    if (widest_ <= warps * kWidestInOneWarp && !variant_.is_deterministic)
      return {{.by_keys = true, .gives_q = true, .gives_k = true, .gives_v = true}};
    const AttentionPass by_queries{.gives_q = true};
    if (qk_ + value_ <= (has_wgmma_ ? kWidestNarrowResults : warps * kWidestResults))
      return {{.by_keys = true, .gives_k = true, .gives_v = true}, by_queries};
    return {{.by_keys = true, .gives_k = true}, by_queries, {.by_keys = true, .gives_v = true}};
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
    const int slices = 2 * accumulators(p) > kWidestResults ? 2 : 1;
    const bool is_float32 = variant_.element == DType::f32;
    const bool is_light = p.is_forward && !modifies_ && !is_float32;
    const int strips = is_light && widest_ <= 128 ? 2 : 1;
    // Narrow heads leave room for several small blocks on a multiprocessor.
    const bool is_narrow = widest_ <= 64;
    const int most_rows = p.is_forward ? 64 * strips : is_narrow ? 64 : 128 / slices;
    for (const auto& [rows, columns, stages] : {std::array{128, 64, 2},
                                                {64, 64, 2},
                                                {64, 64, 1},
                                                {64, 32, 2},
                                                {64, 32, 1},
                                                {32, 32, 1},
                                                {16, 32, 1}}) {
      p.rows = std::min(rows, most_rows);
      p.columns = is_light && is_narrow ? 2 * columns : columns;
      if (is_float32 && p.columns > 32) continue; // Its weights take twice the registers.
      p.qk_stages = p.value_stages = p.is_forward ? 1 : stages;
      p.strips = strips;
      p.slices = std::max(slices, 32 * strips / p.rows);
      // Where backward's scores come from shared memory, squarer results need fewer loads.
      if (!p.is_forward && !is_float32 && p.slices > 1 && p.rows >= 32) {
        p.strips *= 2;
        p.slices *= 2;
      }
      p.qk_slice = slice_of(qk_, p.slices);
      p.value_slice = slice_of(value_, p.slices);
      const int parts = columns / warp::kWarpRows * static_cast<int>(divide_up(qk_, 64));
      p.query_part_columns = p.strips == 1 && parts >= p.threads() / 32 ? 64 : 32;
      p.shared_bytes = shared_bytes(p);
      if (p.shared_bytes <= limit_) return p;
    }
    fail<InternalError>("no tile of attention fits the shared memory");
  }

  /// A bound on the size of the kernel's `Shared`, which checks it.
  int shared_bytes(const AttentionPass& p) const {
    constexpr int kAlignment = 1024, kSlack = 96;
    const int smallest = tile_bytes(8, 8);
    auto sliced = [&](int width) {
      const int slice = slice_of(width, p.slices);
      return p.is_forward ? slice * p.slices : rounded_up(width, slice);
    };
    const int bits = rounded_up(p.rows, 32) * p.columns / 8,
              per_query = p.by_keys ? 4 * p.columns : 0;
    const int score_note = bits + per_query * (modifies_ ? 2 : 1) + kSlack;
    const int value_note = (variant_.has_dropout ? bits : 0) + per_query + kSlack;
    const int tiles_of_scores = p.slices > 1   ? int{p.gives_v} + int{owns_values(p)}
                                : adds_to_q(p) ? (p.has_wgmma ? 2 : 1)
                                               : 0;
    const int exchange = std::max(tiles_of_scores * tile_bytes(p.rows, p.columns), smallest);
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
