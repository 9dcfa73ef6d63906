// A depthwise convolution with a few taps is a short sum of shifted views. Along one axis, as
// state-space and gated delta layers have it, it then reads its input in any layout and fuses with
// the activation behind it:
//
//     y = convolution(x, w)                     =>   y = sum over k of shift(x, k) * w[:, k]
//     dx = convolution_input_gradient(g, w)          dx = sum over k of shift(g, -k) * w[:, k]
//     dw = convolution_weight_gradient(g, x)         dw[:, k] = reduce.add(g * shift(x, k))
//
// Over images it stays with cuDNN, whose forward is twice as fast as its input gradient. So:
//
//     dx = convolution_input_gradient(g, w)     =>   dx = convolution(g, flip(w))

#include "ir/convolution.h"
#include "ops/tensor.h"
#include "passes/hoisting.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

constexpr int64_t kMostTaps = 7, kMostImageTaps = 9;
constexpr int kHeight = 2, kWidth = 3;

bool runs_along_one_axis(const Convolution& c) {
  return c.weight[kHeight] == 1 && c.stride == Shape{1, 1} && c.padding[0] == 0;
}

bool is_channels_last_image(const Node& node) {
  return node.type().strides == dense_strides(node.type().sizes, channels_last(4));
}

bool is_short(const Node& node, const Convolution& c, const Target& target) {
  const int64_t taps = (c.weight[kHeight] * c.weight[kWidth]).constant().value_or(kUnbounded);
  if (runs_along_one_axis(c)) return taps <= kMostTaps;
  // Over images, cuDNN is faster but for the gradients of a convolution that skips pixels.
  return target.cuda && node.op != Op::convolution && c.stride == Shape{2, 2} &&
         taps <= kMostImageTaps && is_channels_last_image(node);
}

/// For each pixel of the output, the pixel of `input` under one tap, or zero in the padding.
Tensor under_tap(Tensor input, const Convolution& c, const Shape& tap) {
  Shape map = coordinates(c.output);
  Expr is_inside = 1;
  for (int axis : {kHeight, kWidth}) {
    const int k = axis - kHeight;
    map[axis] = map[axis] * c.stride[k] + tap[k] * c.dilation[k] - c.padding[k];
    is_inside = is_inside * within(map[axis], c.input[axis]);
  }
  return input.view(c.output, map, is_inside).widen();
}

/// For each pixel of the input, the pixel of `output` that has it under one tap, or zero if none
/// has.
Tensor over_tap(Tensor output, const Convolution& c, const Shape& tap) {
  Shape map = coordinates(c.input);
  Expr exists = 1;
  for (int axis : {kHeight, kWidth}) {
    const int k = axis - kHeight;
    const Expr moved = map[axis] + c.padding[k] - tap[k] * c.dilation[k];
    map[axis] = moved / c.stride[k];
    exists = exists * less(moved % c.stride[k], 1) * within(map[axis], c.output[axis]);
  }
  return output.view(c.input, map, exists).widen();
}

Tensor written_out(const Node& node, const Convolution& c, Tensor a, Tensor b) {
  std::vector<Tensor> sums;
  const int64_t width = c.weight[kWidth].hint();
  for (int64_t k = 0; k < c.weight[kHeight].hint() * width; ++k) {
    const Shape tap{k / width, k % width};
    if (node.op == Op::convolution_weight_gradient) {
      Tensor sum = (a.widen() * under_tap(b, c, tap)).sum({0, kHeight, kWidth});
      sums.push_back(sum.reshape({c.groups, 1, 1, 1}));
      continue;
    }
    Tensor x = node.op == Op::convolution ? under_tap(a, c, tap) : over_tap(a, c, tap);
    Tensor weight = b.slice(kHeight, tap[0], 1).slice(kWidth, tap[1], 1).along(1, c.rank()).widen();
    sums = {sums.empty() ? x * weight : apply(Math::fma, {x, weight, sums[0]})};
  }
  return concatenate(sums, kWidth).reshape(node.type().sizes).to(a.dtype());
}

Tensor stored_as(Tensor x, const Order& order) {
  return x.with(x.builder().buffer(x.value(), dense(x.value()->type, order)));
}

/// The input gradient of a depthwise convolution of stride 1 as a convolution, or null.
Value* as_forward(Rewriter& out, const Node& node, const Convolution& c) {
  if (node.op != Op::convolution_input_gradient || c.stride != Shape{1, 1} ||
      !is_channels_last_image(node))
    return nullptr;
  Shape flipped = coordinates(c.weight);
  Shape padding;
  for (int axis : {kHeight, kWidth}) {
    const Expr last = c.weight[axis] - 1;
    flipped[axis] = last - flipped[axis];
    padding.push_back(last * c.dilation[axis - kHeight] - c.padding[axis - kHeight]);
    if (!proves_nonneg(padding.back())) return nullptr;
  }
  Node forward{.op = Op::convolution};
  forward.arguments = {forward.refer(out[node.value(0)]),
                       forward.refer(out.view(out[node.value(1)], c.weight, flipped)),
                       c.stride,
                       padding,
                       c.dilation,
                       c.groups};
  forward.marks.save = node.marks.save;
  return out.single(std::move(forward), node.type());
}

} // namespace

Graph inline_convolutions(const Graph& graph, const Options& options) {
  auto users = users_of(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (!is_convolution(node.op)) return false;
    Convolution c = Convolution::of(node);
    if (c.rank() != 4 || !c.is_depthwise() || c.weight[0] != c.groups) return false;
    if (const Target& target = options.target(node.type().device); !is_short(node, c, target)) {
      Value* forward = target.cuda ? as_forward(out, node, c) : nullptr;
      if (forward != nullptr) out.replace(node, {forward});
      return forward != nullptr;
    }
    Tensor a(out, out[node.value(0)]);
    Tensor b(out, out[node.value(1)]);
    const bool has_weight = node.op != Op::convolution_weight_gradient;
    // Neighbouring channels then read neighbouring weights.
    if (has_weight) b = stored_as(b, {kHeight, kWidth, 1, 0});
    if (runs_along_one_axis(c)) {
      replace_keeping_layout(out, node, written_out(node, c, a, b).value(),
                             users[&node.results[0]]);
      return true;
    }
    // With so many taps, neither the operands nor the result should be computed twice.
    a = stored_as(a, channels_last(4));
    if (!has_weight) b = stored_as(b, channels_last(4));
    out.replace(node, {out.buffer(written_out(node, c, a, b).value(), node.type())});
    return true;
  });
}

} // namespace hotpass
