#include "templates/attention/cpu/tile_hooks.h"

#include <cmath>

#include "support/hash.h"

namespace hotpass::cpu {
namespace {

/// The parameters of the generated kernel. The captures follow the results.
enum Parameter : uint8_t { kExtent, kScores, kGradients, kFirstResult };

Expr tile_rows() { return Expr::symbol("tile.rows", 1, kTileRows); }
Expr tile_columns() { return Expr::symbol("tile.columns", 1, kTileColumns); }

int count_results(const Kernel& hook) {
  return static_cast<int>(std::ranges::count(hook.code, Code::store, &Instruction::code));
}

Kernel over_tile(const Kernel& hook, bool is_backward) {
  KernelBuilder out(tile_rows(), tile_columns());
  const Expr position = out.kernel.row() * kPitch + out.kernel.column();
  auto field = [&](size_t offset) {
    return out.load(kExtent, DType::i64, static_cast<int64_t>(offset / sizeof(int64_t)));
  };
  auto first = [&](size_t offset, Expr extent) {
    return Expr::variable(kFirstLoaded + field(offset), extent);
  };
  const Id score = out.load(kScores, DType::f32, position);
  const Id lowest = out.constant(-INFINITY, DType::f32);
  const Id is_hidden = out.math(Math::eq, DType::boolean, score, lowest);
  const Expr query = first(offsetof(TileExtent, first_query), hook.rows) + out.kernel.row();
  const Expr key = first(offsetof(TileExtent, first_key), hook.columns) + out.kernel.column();
  out.splice(hook, query, key, [&](Id, Instruction& i) -> std::optional<Id> {
    if (i.code == Code::input) {
      switch (i.buffer) {
      case AttentionHooks::batch: return field(offsetof(TileExtent, batch));
      case AttentionHooks::head: return field(offsetof(TileExtent, head));
      case AttentionHooks::score: return score;
      default: return out.load(kGradients, DType::f32, position);
      }
    }
    if (i.code == Code::load) i.buffer += kFirstResult + count_results(hook);
    if (i.code != Code::store) return std::nullopt;
    Id value = i.operands[1];
    if (i.dtype == DType::boolean) value = out.math(Math::where, DType::f32, value, score, lowest);
    if (i.dtype == DType::f32) {
      value = out.math(Math::where, DType::f32, is_hidden,
                       is_backward ? out.constant(0.0, DType::f32) : lowest, value);
    }
    out.store(kFirstResult + i.buffer, position, value, Level::element);
    return kNone;
  });
  return pruned(out.kernel);
}

} // namespace

TileHook::TileHook(const Kernel& hook, std::string_view name, bool is_backward,
                   const AttentionVariant& variant, const Target& target, AttentionKernels& kernels)
    : routine(kernels.routines.size()), first_scalar_(kernels.scalars.size()) {
  KernelSpec spec{.kernel = over_tile(hook, is_backward),
                  .tiling = {.lanes = target.vector_bytes / 4}};
  spec.name = str("hotpass_", name, '_', hash_text(to_string(spec.kernel)) % 10000);
  spec.parameters.resize(kFirstResult + count_results(hook) + variant.hooks.captures.size());
  for (const Instruction& i : spec.kernel.code) {
    if (i.is_access()) spec.parameters[i.buffer] = {i.dtype, i.code == Code::store};
  }
  KernelSource source = generate(spec);
  sizes_ = std::move(source.sizes);
  failures_ = std::move(source.failures);
  for (Expr size : sizes_)
    kernels.scalars.push_back(size == tile_rows() || size == tile_columns() ? 0 : size);
  kernels.routines.push_back(
      std::make_shared<const Routine>(Routine{spec.name, std::move(source.text), variant.device}));
}

const Failure* TileHook::run(const AttentionProblem& problem, const TileExtent& extent,
                             std::span<void* const> tiles, Entry entry) const {
  static const Expr rows = tile_rows(), columns = tile_columns();
  TileExtent fields = extent;
  std::vector<void*> buffers{&fields};
  buffers.insert(buffers.end(), tiles.begin(), tiles.end());
  for (const TensorArgument& capture : problem.captures) buffers.push_back(capture.data);
  std::vector<int64_t> sizes(sizes_.size());
  for (size_t k = 0; k < sizes.size(); ++k) {
    sizes[k] = sizes_[k] == rows      ? extent.rows
               : sizes_[k] == columns ? extent.columns
                                      : problem.scalars[first_scalar_ + k];
  }
  const int32_t failure = entry(buffers.data(), sizes.data(), 0, 0, 1, 1);
  return failure != 0 ? &failures_[failure - 1] : nullptr;
}

} // namespace hotpass::cpu
