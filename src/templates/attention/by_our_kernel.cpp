#include "ir/attention.h"
#include "templates/attention/executors.h"
#include "templates/attention/regions.h"

namespace hotpass {
namespace {

using A = AttentionArgument;
using D = DenseAttentionArgument;

constexpr int64_t kWidestHead = 512;
/// In float32 our kernel is no faster than matmuls unless a block mask lets it skip tiles, so
/// otherwise it is worth only the memory that it saves.
constexpr int64_t kLeastFloat32Scores = int64_t{1} << 26;
/// For heads wider than this it takes two to four times as long as matmuls, so it must save more.
constexpr int64_t kWidestFastHead = 256, kLeastWideScores = int64_t{1} << 29;
/// Backward's smallest tiles have 96 rows in all, and need some room beside them.
constexpr int64_t kSharedBytesPerFloat32Column = 600;

Argument optional(const std::optional<Expr>& e) { return e ? Argument(*e) : Argument(); }

/// Whether backward does no more to the gradient than to scale it.
bool only_scales(const Attention::Backward& b) {
  return !b.uses.escapes && b.uses.sums.empty() &&
         (!b.uses.d_scores || multiple_of(b.uses.d_scores, b.d_modified));
}

bool is_on_a_gpu_with_fewer_scores(const AttentionInputs& in, int64_t count) {
  return in.q.device().is_cuda() &&
         (product(pick(in.q.sizes(), {0, 1, 2})) * in.k.size(2)).hint() < count;
}

class ByOurKernel : public AttentionExecutor {
public:
  ByOurKernel(const Attention& attention, const Options& options)
      : a_(attention), in_(attention.inputs), f_(attention.function), out_(in_.q.builder()),
        dtype_(options.target(in_.q.device()).cuda ? in_.q.dtype() : DType::f32),
        is_deterministic_(options.deterministic) {}

  bool shares_heads() const override { return true; }

  ForwardResults forward() override {
    Node node{.op = Op::attention, .arguments = std::vector<Argument>(A::count)};
    auto set = [&](size_t k, Tensor x) { node.arguments[k] = node.refer(x.value()); };
    set(A::q, in_.q.to(dtype_));
    set(A::k, a_.k.to(dtype_));
    set(A::v, a_.v.to(dtype_));
    set(A::sinks, in_.sinks ? compacted(in_.sinks.widen()) : Tensor());
    const MaskStructure& mask = f_.mask;
    node.arguments[A::lookback] = optional(mask.lookback);
    node.arguments[A::lookahead] = optional(mask.lookahead);
    set(A::key_mask, mask.keys);
    if (mask.documents) {
      const auto [starts, ends] = document_bounds(mask.documents);
      set(A::document_starts, starts);
      set(A::document_ends, ends);
    }
    set(A::classes, classes());
    if (mask.rest)
      node.arguments[A::mask_mod] = outline({}, {mask.rest}, in_.is_flex).as_argument(node);
    const bool modifies =
        !f_.scale || a_.uses_peaks || !std::ranges::all_of(a_.backwards, only_scales);
    if (modifies) {
      node.arguments[A::score_mod] =
          outline({f_.lifter.scores()}, {f_.modified.to(DType::f32)}, in_.is_flex)
              .as_argument(node);
    } else {
      node.arguments[A::scale] = *f_.scale;
    }
    node.arguments[A::dropout] = in_.dropout;
    node.arguments[A::seed] = node.refer(a_.node.value(D::seed));
    node.arguments[A::stream] = a_.node.arguments[D::stream];

    std::vector<Type> types{a_.node.type()};
    types[0].dtype = dtype_;
    types.resize(modifies ? 3 : 2, a_.node.results[D::lse].type);
    if (modifies && is_half(dtype_)) types.push_back(types[0]);
    forward_ = &out_.add(std::move(node), std::move(types));
    const Tensor peaks = modifies ? saved(2) : Tensor();
    return {saved(0), modifies ? saved(1) + peaks : saved(1), peaks};
  }

  BackwardResults backward(const Attention::Backward& b) override {
    Node node{.op = Op::attention_backward,
              .operands = forward_->operands,
              .arguments = forward_->arguments};
    node.arguments.resize(A::backward_count);
    auto set = [&](size_t k, Tensor x) { node.arguments[k] = node.refer(x.value()); };
    set(A::gradient, b.gradient.to(dtype_));
    set(A::out, saved(0));
    set(A::lse, saved(1));
    set(A::d_lse, b.d_lse);
    std::vector<Type> types;
    for (size_t k : {A::q, A::k, A::v}) types.push_back(heads_type(node.value(k)));

    const Tensor d_scores = b.uses.d_scores ? b.uses.d_scores : b.d_modified * in_.scale;
    // With one term for each element, the order of the additions makes no difference.
    const bool stores = b.uses.escapes || (is_deterministic_ && !b.uses.sums.empty());
    const Tensor position =
        b.d_modified.formula(dot(coordinates(f_.sizes), dense_strides(f_.sizes)));
    const auto sums =
        stores ? std::vector<ScoreGradients::Sum>{{b.d_modified.value(), b.d_modified, position}}
               : b.uses.sums;
    if (node.arguments[A::score_mod].is_none()) {
      node.arguments[A::gradient_scale] = multiple_of(d_scores, b.d_modified).value();
    } else {
      set(A::peaks, saved(2));
      if (is_half(dtype_)) set(A::remainder, saved(3));
      std::vector<Tensor> results{d_scores};
      for (const ScoreGradients::Sum& sum : sums) {
        results.insert(results.end(), {sum.term, sum.position});
        types.push_back(
            dense({.dtype = DType::f32, .device = in_.q.device(), .sizes = sum.total->type.sizes}));
        node.inplace.push_back(static_cast<int>(node.arguments.size()));
        node.arguments.push_back(
            node.refer(out_.constant(0.0, DType::f32, types.back().sizes, in_.q.device())));
      }
      node.arguments[A::score_mod_backward] =
          outline({f_.lifter.scores(), b.d_modified}, results, in_.is_flex).as_argument(node);
    }

    Node& added = out_.add(std::move(node), std::move(types));
    auto result = [&](size_t k) { return Tensor(out_, &added.results[k]); };
    BackwardResults results{result(0), result(1), result(2), stores ? result(3) : Tensor()};
    for (size_t k = 0; k < sums.size() && !stores; ++k) results.sums.push_back(result(3 + k));
    return results;
  }

private:
  Tensor saved(size_t k) const { return {out_, &forward_->results[k]}; }

  Tensor classes() const {
    if (in_.classes) return in_.classes;
    // Finding the classes reads the whole mask, which pays only if several tiles can be skipped.
    if (f_.sizes[kKeyAxis].range().high <= kTileClassSize) return {};
    const Tensor exact = f_.mask.rest ? tile_classes(f_.mask.rest) : Tensor();
    if (!f_.is_needed) return exact;
    const Tensor needed = tile_classes(f_.is_needed);
    return exact ? where(needed > 0, exact, 0) : needed;
  }

  const Attention& a_;
  const AttentionInputs& in_;
  const ScoreFunction& f_;
  Builder& out_;
  DType dtype_;
  bool is_deterministic_;
  Node* forward_ = nullptr;
};

} // namespace

bool has_attention_kernel(const AttentionInputs& in, const Options& options) {
  const Target& target = options.target(in.q.device());
  if (!target.cuda) return in.q.dtype() != DType::f64;
  const bool is_float32 = in.q.dtype() == DType::f32;
  if (is_float32 && !in.is_flex && is_on_a_gpu_with_fewer_scores(in, kLeastFloat32Scores))
    return false;
  const int64_t widest =
      is_float32 ? target.shared_bytes() / kSharedBytesPerFloat32Column / 64 * 64 : kWidestHead;
  auto fits = [&](Expr width) {
    return width.constant() && width.hint() % 8 == 0 && width.hint() <= widest;
  };
  return target.has_mma_sync() && (is_half(in.q.dtype()) || is_float32) && fits(in.q.size(3)) &&
         fits(in.v.size(3));
}

bool prefers_matmuls(const AttentionInputs& in, const Options& options) {
  if (std::max(in.q.size(3).hint(), in.v.size(3).hint()) > kWidestFastHead)
    return is_on_a_gpu_with_fewer_scores(in, kLeastWideScores);
  // ATen's kernel keeps float32's accuracy too, and takes twice as long as matmuls in TF32.
  return in.q.dtype() == DType::f32 && options.expects_tf32 &&
         is_on_a_gpu_with_fewer_scores(in, kLeastFloat32Scores);
}

std::unique_ptr<AttentionExecutor> by_our_kernel(const Attention& attention,
                                                 const Options& options) {
  if (!has_attention_kernel(attention.inputs, options)) return nullptr;
  return std::make_unique<ByOurKernel>(attention, options);
}

} // namespace hotpass
