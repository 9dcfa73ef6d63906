// A depthwise convolution with a few taps is a short sum of shifted views. Along one axis, as
// state-space and gated delta layers have it, it then reads its input in any layout and fuses with
// the activation behind it:
//
//     y = convolution(x, w)                     =>   y = sum over k of shift(x, k) * w[:, k]
//     dx = convolution_input_gradient(g, w)          dx = sum over k of shift(g, -k) * w[:, k]
//     dw = convolution_weight_gradient(g, x)         dw[:, k] = reduce.add(g * shift(x, k))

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

bool is_short_depthwise(const Node& node, const Convolution& c, const Target& target) {
  if (c.rank() != 4 || !c.is_depthwise() || c.weight[0] != c.groups) return false;
  const int64_t taps = (c.weight[kHeight] * c.weight[kWidth]).constant().value_or(kUnbounded);
  if (runs_along_one_axis(c)) return taps <= kMostTaps;
  // Over images, cuDNN is faster but for the gradients of a convolution that skips pixels.
  return target.cuda && node.op != Op::convolution && c.stride == Shape{2, 2} &&
         taps <= kMostImageTaps &&
         node.type().strides == dense_strides(node.type().sizes, channels_last(4));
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

} // namespace

Graph inline_convolutions(const Graph& graph, const Options& options) {
  auto users = users_of(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (!is_convolution(node.op)) return false;
    Convolution c = Convolution::of(node);
    if (!is_short_depthwise(node, c, options.target(node.type().device))) return false;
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
