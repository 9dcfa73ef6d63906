// Runs the hidden linear layers in float8. Each factor is scaled so that its largest magnitude
// becomes the largest number of its dtype, and is cast once, to both layouts:
//
//     y  = matmul(x, w)               xq, xs = quantize(x, f8e4m3)
//     dx = matmul(dy, w.T)      =>    wq, ws = quantize(w, f8e4m3)
//     dw = matmul(x.T, dy)            gq, gs = quantize(dy, f8e5m2)
//                                     y  = scaled_matmul(xq, wq, xs, ws)
//                                     dx = scaled_matmul(gq, wq.T, gs, ws)
//                                     dw = scaled_matmul(xq.T, gq, xs, gs)
//
// Gradients get the dtype with the wider range. The builder merges equal nodes, so factors that
// several matmuls read are quantized only once.

#include <unordered_set>

#include "ir/grouped_matmul.h"
#include "ir/scaled_matmul.h"
#include "ops/float8.h"
#include "ops/matmul.h"
#include "passes/hoisting.h"
#include "passes/linear_layers.h"
#include "passes/passes.h"
#include "templates/gemm/lower.h"

namespace hotpass {
namespace {

/// The cost model counts in the time that a GPU takes to move a byte. On an H100, float8 saves
/// that much in this many multiply-adds of a 16-bit GEMM. Other cards with float8 gain more.
constexpr double kMultiplyAddsPerByte = 336;
/// For each element of an activation: the cast reads 2 and writes 1 for each layout, and work that
/// would have fused with a 16-bit GEMM makes a trip of its own.
constexpr double kActivationBytes = 7;
/// A weight is read once for its largest magnitude, and once more for the cast.
constexpr double kWeightBytes = 6;
/// The two or three launches that quantize one tensor.
constexpr double kLaunchBytes = 24e6;
/// Adapters and other thin layers never gain, and are left alone on a CPU too.
constexpr int64_t kNarrowestLayer = 32;
constexpr int64_t kLongRow = 8192;
/// Keeps the scale of a tensor of zeros finite.
constexpr double kLeastMagnitude = 1e-20;

/// Only our kernel for Hopper multiplies the experts' groups in float8, and it takes no padding.
bool has_kernel(const Node& node, const Options& options) {
  if (node.op == Op::matmul) return true;
  const Shape& sizes = node.value(1)->type.sizes;
  return proves_multiple(sizes[1], kFloat8Multiple) && proves_multiple(sizes[2], kFloat8Multiple) &&
         (!node.type().device.is_cuda() || is_grouped_on_hopper(node, options));
}

/// A CPU only emulates float8, to show its arithmetic. So there, size does not count.
bool gains(const LinearLayer& layer) {
  const Type& x = layer.forward->value(0)->type;
  const Type& w = layer.forward->value(1)->type;
  if (widened(x.dtype) != DType::f32 || is_float8(x.dtype) ||
      std::min(x.sizes[1].hint(), w.sizes.back().hint()) < kNarrowestLayer)
    return false;
  if (!x.device.is_cuda()) return true;
  auto elements = [](const Type& type) { return static_cast<double>(type.numel().hint()); };
  const double multiply_adds = elements(x) * static_cast<double>(w.sizes.back().hint());
  const double matmuls = static_cast<double>(1 + std::min<size_t>(layer.gradients.size(), 2));
  // An f32 GEMM takes at least twice as long, and so has three times as much to lose.
  const double saved = matmuls * multiply_adds / kMultiplyAddsPerByte * (is_half(x.dtype) ? 1 : 3);
  double spent =
      kWeightBytes * elements(w) + kLaunchBytes +
      (kActivationBytes * elements(x) + kLaunchBytes) / static_cast<double>(layer.siblings);
  if (!layer.gradients.empty())
    spent += kActivationBytes * elements(layer.forward->type()) + kLaunchBytes;
  return saved > spent;
}

struct Quantized {
  Tensor elements;
  Tensor scale; ///< Takes them back to the original's range.
};

/// Whether a reduction, as in a norm, is part of the formula for `value`.
bool follows_reduction(const Value* value) {
  std::unordered_set<const Node*> seen;
  for (std::vector<const Node*> stack{value->node}; !stack.empty();) {
    const Node* node = stack.back();
    stack.pop_back();
    if (node->op == Op::reduce) return true;
    if (is_statement(node->op) || !seen.insert(node).second) continue;
    for (const Value* operand : node->operands) stack.push_back(operand->node);
  }
  return false;
}

/// In two stages, of which the first fuses into the kernel that makes `x`. A norm needs that to
/// run along rows. Other long rows would take a whole multiprocessor each.
Tensor largest_magnitude(Tensor x) {
  const int last = x.rank() - 1;
  const bool by_rows = x.size(last).hint() < kLongRow || follows_reduction(x.value());
  Tensor partial = abs(x.widen()).reduce(Math::max, by_rows ? Order{last} : row_major(last));
  return partial.reduce(Math::max, row_major(x.rank())).reshape({});
}

/// The number that takes a tensor to the whole range of a float8 dtype, and its inverse.
struct Scales {
  Scales(Tensor x, DType dtype) {
    Tensor largest = maximum(largest_magnitude(x), kLeastMagnitude);
    factor = (largest_float8(dtype) / largest).stored();
    inverse = (largest / largest_float8(dtype)).stored();
  }
  Tensor factor, inverse;
};

/// `x * factor`, with zeros up to `sizes`. The rows that are added repeat the last one and have a
/// factor of zero, since loads under a condition would wait for each other.
Tensor scaled_and_padded(Tensor x, Tensor factor, const Shape& sizes) {
  const Shape at = coordinates(sizes);
  Tensor repeated = x.view(sizes, {min(at[0], x.size(0) - 1), at[1]}, less(at[1], x.size(1)));
  return repeated.widen() * factor.view(sizes, {}, less(at[0], x.size(0)));
}

/// The matrices `x`, which are in memory order, with the axis `inner` running along memory instead.
/// The copy is made here even if only backward reads it, so that it joins the kernel of the cast.
Tensor along(Tensor x, int inner) {
  const int last = x.rank() - 1;
  Tensor transposed = x.transpose(last - 1, last).stored().transpose(last - 1, last);
  return inner == last ? x : transposed;
}

/// The order of the axes of a matrix or a batch of them, in which it and its transpose are equal.
Order memory_order(Tensor x) {
  Order order = row_major(x.rank());
  const auto& strides = x.value()->source_strides;
  if (strides.end()[-2] != 0 && strides.end()[-2] < strides.back())
    std::swap(order.end()[-2], order.back());
  return order;
}

/// A cast is at the limit of what a GPU can compute for each byte that it moves. So what takes any
/// arithmetic is stored, by the kernel that finds its largest magnitude, and not computed again.
Tensor computed_once(Tensor x) {
  const Node* maker = x.value()->node;
  while (maker->op == Op::view || is_math(*maker, Math::convert)) maker = maker->operands[0]->node;
  return computes(maker->op) ? x.stored() : x;
}

/// `matrix` in float8, with the axis `inner` running along memory. It is extended with zeros, to
/// sizes that tensor cores take.
Quantized quantize(Tensor matrix, DType dtype, int inner) {
  const Order order = memory_order(matrix);
  Tensor x = computed_once(matrix.permute(order));
  const Scales scales(x, dtype);
  const Shape sizes{round_up(x.size(0), kFloat8Multiple), round_up(x.size(1), kFloat8Multiple)};
  Tensor elements = scaled_and_padded(x, scales.factor, sizes).to(dtype).stored();
  return {along(elements, order[inner]).permute(order), scales.inverse};
}

/// A factor of a grouped GEMM. Where its rows are gathered, their source is cast, since each token
/// goes to several experts. The template lays out the rows for a weight gradient.
Quantized quantize_groups(Tensor matrix, DType dtype) {
  const Order order = memory_order(matrix);
  Tensor x = matrix.permute(order);
  const Node* gather = x.value()->node;
  while (gather->op == Op::buffer) gather = gather->operands[0]->node;
  const bool is_gathered = gather->op == Op::gather && x.rank() == 2 &&
                           gather->operands[0]->type.rank() == 2 &&
                           gather->operands[0]->type.sizes[1] == x.size(1);
  Tensor source = is_gathered ? x.with(gather->operands[0]) : x;
  const Scales scales(source, dtype);
  Tensor elements = (source.widen() * scales.factor).to(dtype).stored();
  if (is_gathered) {
    std::vector<Value*> indices(gather->operands.begin() + 1, gather->operands.end());
    elements = x.with(x.builder().gather(elements.value(), x.sizes(), gather->arguments[0].shape(),
                                         indices, gather->arguments[1].shape()));
  }
  return {(x.rank() == 3 ? along(elements, order[1]) : elements).permute(order), scales.inverse};
}

/// What a matmul is to its layer.
struct Role {
  std::optional<size_t> tangent; ///< Which of its factors is a gradient, if one is.
  bool is_weight_gradient = false;

  DType dtype_of(size_t factor) const { return tangent == factor ? DType::f8e5m2 : DType::f8e4m3; }
};

/// The sums have the range of a bf16, so the scales can wait for the epilogue.
Tensor grouped_in_float8(Rewriter& out, const Node& node, const Role& role) {
  Node gemm{.op = Op::grouped_matmul, .marks = node.marks};
  Tensor scale;
  for (size_t k : {0, 1}) {
    const Quantized factor = quantize_groups({out, out[node.value(k)]}, role.dtype_of(k));
    gemm.arguments.push_back(gemm.refer(factor.elements.value()));
    scale = scale ? scale * factor.scale : factor.scale;
  }
  gemm.arguments.push_back(gemm.refer(out[node.value(GroupedArgument::ends)]));
  gemm.arguments.resize(GroupedArgument::count);
  Type type = node.type();
  type.dtype = DType::bf16;
  return (Tensor(out, out.single(std::move(gemm), type)).widen() * scale).to(node.type().dtype);
}

Tensor dense_in_float8(Rewriter& out, const Node& node, const Role& role) {
  const Quantized a = quantize({out, out[node.value(0)]}, role.dtype_of(0), 1);
  const Quantized b = quantize({out, out[node.value(1)]}, role.dtype_of(1), 0);
  const Type& type = node.type();
  Tensor bias = node.value(2) != nullptr ? Tensor(out, out[node.value(2)]) : Tensor();
  const bool takes_bias = bias && bias.rank() == 1 && is_half(type.dtype);
  // A weight gradient sums over any number of rows, which would outgrow fast accumulation.
  Tensor result = scaled_matmul(a.elements.slice(0, 0, type.sizes[0]), b.elements,
                                takes_bias ? zero_extended(bias, {b.elements.size(1)}) : Tensor(),
                                a.scale, b.scale, type.dtype, !role.is_weight_gradient)
                      .slice(1, 0, type.sizes[1]);
  result.value()->node->marks.save |= node.marks.save;
  return bias && !takes_bias ? result + bias : result;
}

} // namespace

Graph quantize_matmuls(const Graph& graph, const Options& options) {
  std::unordered_map<const Node*, Role> roles;
  for (const LinearLayer& layer :
       options.float8 ? find_hidden_layers(graph) : std::vector<LinearLayer>()) {
    const Device device = layer.forward->type().device;
    HOTPASS_CHECK(!device.is_cuda() || options.target(device).has_float8(),
                  "float8 needs a GPU of compute capability 8.9 or later");
    if (!gains(layer) || !has_kernel(*layer.forward, options)) continue;
    roles[layer.forward] = {};
    for (const auto& gradient : layer.gradients)
      roles[gradient.matmul] = {gradient.tangent, gradient.is_of_weight};
  }
  const auto users = users_of(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    auto found = roles.find(&node);
    if (found == roles.end()) return false;
    auto* in_float8 = node.op == Op::matmul ? dense_in_float8 : grouped_in_float8;
    replace_keeping_layout(out, node, in_float8(out, node, found->second).value(),
                           users[&node.results[0]]);
    return true;
  });
}

} // namespace hotpass
