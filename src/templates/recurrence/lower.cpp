// Turns the operators into calls that the kernels take, with operands in the kernels' dtype and
// layout. What backward leaves unfinished becomes primitives, which fuse with their readers:
//
//     dq, dk, dv, ... = hotpass.linear_recurrence_backward(q, k, v, ...)
//  =>
//     dq_by_head, dk_by_head, d_residual, ... = template.recurrence_backward(q, k, v, ...)
//     dq = reduce.add(dq_by_head)      over each group of heads
//     dv = mul(d_residual, beta)
//
// A call that stays, as one in float64 does, runs the operator's Python implementation.

#include "ops/tensor.h"
#include "passes/hoisting.h"
#include "passes/placement.h"
#include "templates/recurrence/recurrence.h"

namespace hotpass::recurrence {
namespace {

constexpr std::string_view kForwardOperator = "hotpass.linear_recurrence.default";
constexpr std::string_view kBackwardOperator = "hotpass.linear_recurrence_backward.default";

class RecurrenceLowering {
public:
  RecurrenceLowering(Rewriter& out, const Node& node, const Variant& variant,
                     const PerValue<std::vector<Node*>>& users)
      : out_(out), node_(node), variant_(variant), users_(users), v_(heads(In::v)) {}

  void forward() {
    std::vector<Tensor> results = call(kForwardCall, {result(variant_.element, v_.sizes())});
    for (size_t k = 0; k < results.size(); ++k) replace(k, results[k]);
  }

  void backward() {
    Shape by_head = operand(In::k).sizes();
    by_head[2] = v_.size(2) / variant_.summed_heads();
    const Type d_key = result(variant_.element, by_head);
    const Type d_scalar =
        result(DType::f32, {variant_.key_slices(), v_.size(0), v_.size(1), v_.size(2)});
    const std::vector<Tensor> d = call(
        kBackwardCall, {d_key, d_key, result(variant_.element, v_.sizes()), d_scalar, d_scalar});

    const Shape by_group{by_head[0], by_head[1], operand(In::k).size(2),
                         variant_.group / variant_.summed_heads(), by_head[3]};
    for (size_t k : {Out::d_q, Out::d_k}) replace(k, d[k].widen().reshape(by_group).sum({3}));
    const Tensor d_residual = d[Out::d_residual].widen();
    const Tensor beta = floats(In::beta);
    replace(Out::d_residual, d_residual * beta.unsqueeze(3));
    replace(Out::d_log_decay, d[Out::d_log_decay].sum({0}));
    Tensor d_beta = (d_residual * v_.widen()).sum({3}).reshape(beta.sizes());
    if (variant_.is_delta_rule) d_beta = d_beta + d[Out::d_beta].sum({0}).reshape(beta.sizes());
    replace(Out::d_beta, d_beta);
    if (d.size() > Out::d_initial) replace(Out::d_initial, d[Out::d_initial]);
  }

private:
  /// Past the copy with eager's strides, which `decompose` gives to every call.
  Tensor operand(size_t position) const {
    const Value* old = node_.value(position);
    if (old == nullptr) return {};
    Value* value = out_[old];
    return {out_, value->node->op == Op::buffer ? value->node->operands[0] : value};
  }

  Tensor heads(size_t position) const {
    auto accepts = [&](const Type& type) {
      for (int k = 0; k < 3; ++k) { // TMA cannot broadcast.
        if (type.sizes[k] != 1 && type.strides[k] == 0) return false;
      }
      return type.strides[3] == 1 && (!variant_.uses_tensor_cores() || has_aligned_rows(type, 3));
    };
    const Tensor x = operand(position).to(variant_.element);
    return x.with(place(out_, x.value(), accepts, row_major(4)));
  }

  Tensor floats(size_t position) const {
    const Tensor x = operand(position);
    return x ? x.with(place_dense(out_, x.to(DType::f32).value())) : x;
  }

  Type result(DType dtype, const Shape& sizes) const {
    return dense({.dtype = dtype, .device = v_.device(), .sizes = sizes});
  }

  /// The call also gives the operator's last result, which is a state, if that is read.
  std::vector<Tensor> call(std::string_view name, std::vector<Type> types) {
    Node call{.name = std::string(name), .marks = node_.marks};
    for (Tensor x : {heads(In::q), heads(In::k), v_, floats(In::log_decay), floats(In::beta),
                     floats(In::initial)}) {
      call.arguments.push_back(call.refer(x.value()));
    }
    call.arguments.emplace_back(variant_.is_delta_rule);
    if (name == kBackwardCall) {
      for (Tensor x : {heads(In::d_out), floats(In::d_final)})
        call.arguments.push_back(call.refer(x.value()));
    }
    const Value& state = node_.results.back();
    if (!users_[&state].empty()) types.push_back(result(DType::f32, state.type.sizes));
    std::vector<Tensor> results;
    for (Value& value : out_.add(std::move(call), std::move(types)).results)
      results.emplace_back(out_, &value);
    return results;
  }

  void replace(size_t position, Tensor x) {
    const Value& old = node_.results.at(position);
    replace_keeping_layout(out_, old, x.reshape(old.type.sizes).to(old.type.dtype).value(),
                           users_[&old]);
  }

  Rewriter& out_;
  const Node& node_;
  const Variant& variant_;
  const PerValue<std::vector<Node*>>& users_;
  Tensor v_;
};

} // namespace

Graph lower(const Graph& graph, const Options& options) {
  const auto users = users_of(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (node.name != kForwardOperator && node.name != kBackwardOperator) return false;
    std::optional<Variant> variant = Variant::of(node);
    if (!variant) return false;
    if (!suits_tensor_cores(*variant, options.target(node.type().device)))
      variant->element = DType::f32;
    RecurrenceLowering lowering(out, node, *variant, users);
    node.name == kForwardOperator ? lowering.forward() : lowering.backward();
    return true;
  });
}

} // namespace hotpass::recurrence
