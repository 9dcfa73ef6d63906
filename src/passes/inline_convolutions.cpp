// A depthwise convolution with a few taps along one axis, as state-space and gated delta layers
// have, is a short sum of shifted views. Generated, it reads its input in any layout and fuses with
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

constexpr int64_t kMostTaps = 7;
constexpr int kTime = 3; // The axis along which it convolves.

bool is_short_depthwise(const Convolution& c) {
  return c.rank() == 4 && c.is_depthwise() && c.weight[0] == c.groups && c.weight[2] == 1 &&
         c.weight[kTime].constant().value_or(kUnbounded) <= kMostTaps && c.stride == Shape{1, 1} &&
         c.padding[0] == 0;
}

/// `x[..., t + by]` for each t of `sizes`, and zero beyond its ends.
Tensor shifted(Tensor x, const Shape& sizes, Expr by) {
  Shape map = coordinates(sizes);
  map[kTime] = map[kTime] + by;
  return x.view(sizes, map, within(map[kTime], x.size(kTime))).widen();
}

} // namespace

Graph inline_convolutions(const Graph& graph, const Options& options) {
  auto users = users_of(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (!is_convolution(node.op) || !options.target(node.type().device).cuda) return false;
    Convolution c = Convolution::of(node);
    if (!is_short_depthwise(c)) return false;
    Tensor a(out, out[node.value(0)]);
    Tensor b(out, out[node.value(1)]);
    std::vector<Tensor> sums;
    for (int64_t k = 0; k < c.weight[kTime].hint(); ++k) {
      Expr offset = k * c.dilation[1] - c.padding[1];
      if (node.op == Op::convolution_weight_gradient) {
        Tensor sum = (a.widen() * shifted(b, c.output, offset)).sum({0, 2, kTime});
        sums.push_back(sum.reshape({c.groups, 1, 1, 1}));
        continue;
      }
      Tensor x = shifted(a, node.type().sizes, node.op == Op::convolution ? offset : -offset);
      Tensor tap = b.slice(kTime, k, 1).along(1, c.rank()).widen();
      sums = {sums.empty() ? x * tap : apply(Math::fma, {x, tap, sums[0]})};
    }
    replace_keeping_layout(out, node, concatenate(sums, kTime).to(a.dtype()).value(),
                           users[&node.results[0]]);
    return true;
  });
}

} // namespace hotpass
