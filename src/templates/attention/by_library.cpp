#include "ops/matmul.h"
#include "passes/placement.h"
#include "templates/attention/executors.h"

namespace hotpass {
namespace {

enum class Library : uint8_t { flash, efficient, cpu };

/// ATen's kernels put the batch on an axis of their grid that ends here. The memory-efficient one
/// splits a larger batch, unless it has dropout. A call of torch's own function has the same
/// limits.
bool may_exceed_grid(const AttentionInputs& in) {
  constexpr int64_t kLongestAxis = 65535;
  return in.modified && in.q.size(0).range().high > kLongestAxis;
}

/// An additive mask in memory, with aligned rows, broadcast by strides.
Value* as_bias(Tensor mask, Tensor q, const Shape& scores) {
  mask = compacted(mask.broadcast(scores));
  if (mask.dtype() == DType::boolean) mask = where(mask, q.number(0.0), -INFINITY);
  Shape sizes = mask.sizes();
  sizes[kKeyAxis] = scores[kKeyAxis];
  mask = mask.to(q.dtype()).broadcast(sizes);
  Type type = padded(mask.value()->type, row_major(4));
  Value* buffer = mask.builder().buffer(mask.value(), type);
  for (int k = 0; k < 3; ++k) {
    if (sizes[k] != scores[k]) type.strides[k] = 0;
  }
  type.sizes = scores;
  return mask.builder().alias(buffer, type);
}

/// What the library's causal flag leaves of the mask. Null if nothing.
Tensor remaining_mask(const Attention& a) {
  const ScoreFunction& f = a.function;
  const MaskStructure& mask = f.mask;
  if (!f.scale) return a.inputs.mask;
  if (mask.rest || mask.documents || mask.lookback || mask.lookahead.value_or(0) != 0)
    return all_of(f.conditions);
  return mask.keys ? mask.keys.reshape({f.sizes[0], 1, 1, f.sizes[3]}) : Tensor();
}

class ByLibrary : public AttentionExecutor {
public:
  ByLibrary(const Attention& attention, const Target& target)
      : a_(attention), out_(attention.inputs.q.builder()), causal_(a_.function.mask.lookahead == 0),
        scale_(a_.function.scale.value_or(a_.inputs.scale)) {
    const AttentionInputs& in = a_.inputs;
    if (Tensor mask = remaining_mask(a_)) bias_ = as_bias(mask, in.q, a_.function.sizes);
    // Flash aligns a causal mask with the last key, and torch with the first.
    const bool suits_flash = bias_ == nullptr && !may_exceed_grid(in) && is_half(in.q.dtype()) &&
                             target.has_mma_sync() && in.q.size(3) == in.v.size(3) &&
                             in.q.size(3).range().high <= 128 &&
                             (!causal_ || in.q.size(2) == in.k.size(2));
    library_ = !in.q.device().is_cuda() ? Library::cpu
               : suits_flash            ? Library::flash
                                        : Library::efficient;
  }

  bool shares_heads() const override { return library_ != Library::efficient; }

  ForwardResults forward() override {
    Node call = start_call();
    std::vector<Type> types{heads_type(a_.node.type())};
    const Type object{.kind = Type::object};
    const double dropout = a_.inputs.dropout;
    auto& arguments = call.arguments;
    switch (library_) {
    case Library::cpu:
      call.name = "aten._scaled_dot_product_flash_attention_for_cpu.default";
      arguments.insert(arguments.end(), {dropout, causal_, call.refer(bias_), scale_});
      types.push_back(object);
      break;
    case Library::efficient:
      call.name = "aten._scaled_dot_product_efficient_attention.default";
      arguments.insert(arguments.end(), {call.refer(bias_), true, dropout, causal_, scale_});
      types.resize(4, object);
      break;
    case Library::flash:
      call.name = "aten._scaled_dot_product_flash_attention.default";
      arguments.insert(arguments.end(), {dropout, causal_, false, scale_});
      types.resize(9, {.kind = Type::none});
      types[1] = types[6] = types[7] = object;
      break;
    }
    call.marks.random = dropout > 0;
    forward_ = &out_.add(std::move(call), std::move(types));
    return {{out_, forward_->result()}};
  }

  BackwardResults backward(const Attention::Backward& b) override {
    Node call = start_call();
    call.name = forward_->name;
    call.name.insert(call.name.rfind('.'), "_backward");
    auto saved = [&](size_t k) { return call.refer(&forward_->results[k]); };
    std::vector<Type> types;
    for (const Value* operand : call.operands) types.push_back(heads_type(operand->type));
    const double dropout = a_.inputs.dropout;
    auto& arguments = call.arguments;
    arguments.insert(arguments.begin(), call.refer(place_heads(out_, b.gradient.value())));
    switch (library_) {
    case Library::cpu:
      arguments.insert(arguments.end(),
                       {saved(0), saved(1), dropout, causal_, call.refer(bias_), scale_});
      break;
    case Library::efficient:
      arguments.insert(arguments.end(),
                       {call.refer(bias_), saved(0), saved(1), saved(2), saved(3), dropout,
                        Argument::List{true, true, true, false}, causal_, scale_});
      types.push_back({.kind = Type::none});
      break;
    case Library::flash:
      arguments.insert(arguments.end(),
                       {saved(0), saved(1), Argument(), Argument(), a_.inputs.q.size(2),
                        a_.inputs.k.size(2), dropout, causal_, saved(6), saved(7), scale_});
      break;
    }
    Node& added = out_.add(std::move(call), std::move(types));
    return {{out_, &added.results[0]}, {out_, &added.results[1]}, {out_, &added.results[2]}};
  }

private:
  Node start_call() const {
    Node call{.op = Op::call};
    const AttentionInputs& in = a_.inputs;
    for (Tensor x : {in.q, shares_heads() ? a_.k : in.k, shares_heads() ? a_.v : in.v})
      call.arguments.push_back(call.refer(place_heads(out_, x.value())));
    return call;
  }

  const Attention& a_;
  Builder& out_;
  bool causal_;
  double scale_;
  Value* bias_ = nullptr;
  Library library_;
  Node* forward_ = nullptr;
};

/// Whether backward does to the gradient what the library's does.
bool is_standard(const Attention& a, const Attention::Backward& b) {
  if (b.d_lse || b.uses.escapes || !b.uses.sums.empty()) return false;
  return !a.inputs.modified || b.uses.scores_backward == nullptr ||
         multiple_of(b.uses.d_scores, b.d_modified) == a.function.scale;
}

} // namespace

bool prefers_library(const AttentionInputs& in, const Options& options) {
  // On a GPU, ATen's float32 kernel works as ours does and needs no compiling, but it would need a
  // block mask written out.
  if (options.target(in.q.device()).cuda)
    return in.q.device().is_cuda() && in.q.dtype() == DType::f32 && !in.is_flex;
  // On a CPU our kernel works in float32, and ATen's may have matrix instructions for 16 bits.
  // Our GEMM also wastes most of its registers on a very narrow head.
  constexpr int64_t kNarrowest = 16;
  return !in.modified &&
         (is_half(in.q.dtype()) || (in.q.size(3).hint() < kNarrowest && !in.mask && !in.causal));
}

std::unique_ptr<AttentionExecutor> by_library(const Attention& a, const Options& options) {
  const AttentionInputs& in = a.inputs;
  const Target& target = options.target(in.q.device());
  const bool takes_operands =
      !in.q.device().is_cuda()
          ? in.dropout == 0 && in.q.size(3) == in.v.size(3)
          : in.q.dtype() != DType::f64 && !(may_exceed_grid(in) && in.dropout > 0) &&
                proves_multiple(in.q.size(3), 8) && proves_multiple(in.v.size(3), 8) &&
                (in.q.dtype() != DType::bf16 || target.has_mma_sync());
  const bool takes = takes_operands && (a.function.scale || !in.modified) && !in.classes &&
                     !in.sinks && !a.uses_lse && !a.uses_peaks &&
                     std::ranges::all_of(a.backwards, [&](auto& b) { return is_standard(a, b); });
  return takes ? std::make_unique<ByLibrary>(a, target) : nullptr;
}

} // namespace hotpass
