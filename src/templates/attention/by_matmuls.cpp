#include "ir/attention.h"
#include "templates/attention/executors.h"

namespace hotpass {
namespace {

class ByMatmuls : public AttentionExecutor {
public:
  explicit ByMatmuls(const Attention& attention) : a_(attention), in_(attention.inputs) {}

  bool shares_heads() const override { return false; }

  ForwardResults forward() override {
    const ScoreFunction& f = a_.function;
    Tensor seen = all_of(f.conditions);
    if (in_.classes) seen = apply_classes(in_.classes, seen, f.sizes);
    const Tensor scores = seen ? where(seen, f.modified, -INFINITY) : f.modified;
    const Tensor sinks = in_.sinks ? in_.sinks.unsqueeze(3).to(scores.dtype()) : Tensor();
    Tensor peaks = scores.reduce(Math::max, {kKeyAxis});
    if (sinks) peaks = maximum(peaks, sinks);
    const Tensor shift = where(eq(peaks, -INFINITY), 0, peaks);
    const Tensor powers = exp(scores - shift);
    Tensor total = powers.sum({kKeyAxis});
    if (sinks) total = total + exp(sinks - shift);
    weights_ = powers * where(eq(total, 0), 0, 1 / total);
    out_ = matmul_heads(dropped(weights_).to(in_.v.dtype()), in_.v);
    const Shape rows = pick(f.sizes, {0, 1, 2});
    return {out_, (peaks + log(total)).reshape(rows), peaks.reshape(rows)};
  }

  BackwardResults backward(const Attention::Backward& b) override {
    const Tensor d_weights = dropped(matmul_heads(b.gradient, in_.v.transpose(2, 3)).widen());
    Tensor delta = (weights_ * d_weights).sum({kKeyAxis});
    if (b.d_lse) delta = delta - b.d_lse.unsqueeze(3).to(delta.dtype());
    const Tensor d_modified = weights_ * (d_weights - delta);
    const Tensor used = dropped(weights_).to(in_.v.dtype());
    auto [d_q, d_k] = pull_back_scores(d_modified * in_.scale, in_.q, in_.k);
    return {d_q, d_k, matmul_heads(used.transpose(2, 3), b.gradient), d_modified, {}, false};
  }

private:
  Tensor dropped(Tensor x) const {
    using D = DenseAttentionArgument;
    if (in_.dropout == 0) return x;
    const Tensor draws =
        x.with(x.builder().single({.op = Op::random,
                                   .operands = {a_.node.value(D::seed)},
                                   .arguments = {a_.node.arguments[D::stream]}},
                                  {.dtype = DType::f32, .device = x.device(), .sizes = x.sizes()}));
    return where(draws < 1 - in_.dropout, x / (1 - in_.dropout), 0);
  }

  const Attention& a_;
  const AttentionInputs& in_;
  Tensor weights_, out_;
};

} // namespace

std::unique_ptr<AttentionExecutor> by_matmuls(const Attention& attention) {
  return std::make_unique<ByMatmuls>(attention);
}

std::pair<Tensor, Tensor> pull_back_scores(Tensor d_scores, Tensor q, Tensor k) {
  d_scores = d_scores.to(q.dtype());
  return {matmul_heads(d_scores, k), matmul_heads(d_scores.transpose(2, 3), q)};
}

} // namespace hotpass
