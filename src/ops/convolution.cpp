// Convolutions, which become library nodes. A bias and its gradient are ordinary work beside them.

#include "ir/convolution.h"

#include "ops/table.h"

namespace hotpass {
namespace {

/// A call of `convolution` or of its gradient, whose settings come one argument later.
class ConvolutionCall {
public:
  ConvolutionCall(const Call& c, bool is_gradient)
      : c_(c), first_(is_gradient ? 4 : 3), is_transposed_(c.flag(first_ + 3)),
        x_(image(is_gradient ? 1 : 0)), w_(image(is_gradient ? 2 : 1)) {
    Expr groups = c.size(first_ + 5);
    Shape stride = setting(0, 1);
    Shape padding = setting(1, 0);
    Shape dilation = setting(2, 1);
    Shape surplus = setting(4, 0);
    for (size_t k = 0; k < stride.size(); ++k) {
      if (!proves_nonneg(padding[k]) || !proves_nonneg(dilation[k] - 1) ||
          !proves_within(is_transposed_ ? surplus[k] : 0, stride[k]))
        refuse("its padding, stride or dilation is unusual");
    }
    if (!is_float(x_.dtype()) || w_.dtype() != x_.dtype())
      refuse("its operands are not floats of one dtype");
    if (x_.numel() == 0 || w_.numel() == 0) refuse("it is empty");
    c.expect_sizes({x_.size(1)}, {is_transposed_ ? w_.size(0) : w_.size(1) * groups});
    settings_ = {stride, padding, dilation, groups};
    bool is_depthwise = groups != 1 && groups == x_.size(1);
    order_ = prefers_channels_last(is_depthwise) ? channels_last(x_.rank()) : row_major(x_.rank());
  }

  Tensor output() const {
    Tensor y = node(is_transposed_ ? Op::convolution_input_gradient : Op::convolution, x_, w_,
                    with_height(c_.out().sizes));
    if (!c_.has(2)) return y;
    Tensor bias = c_.tensor(2);
    if (bias.dtype() != y.dtype()) refuse("its operands are not floats of one dtype");
    c_.expect_sizes(bias.sizes(), {y.size(1)});
    return y + bias.along(1, y.rank());
  }

  Results gradients() const {
    Tensor g = image(0);
    if (g.dtype() != x_.dtype()) refuse("its operands are not floats of one dtype");
    Results results(3);
    if (c_.wants(0))
      results[0] = node(is_transposed_ ? Op::convolution : Op::convolution_input_gradient, g, w_,
                        x_.sizes());
    if (c_.wants(1)) {
      results[1] = node(Op::convolution_weight_gradient, is_transposed_ ? x_ : g,
                        is_transposed_ ? g : x_, w_.sizes());
    }
    Order axes = row_major(g.rank());
    std::erase(axes, 1);
    results[2] = g.sum(axes);
    return results;
  }

private:
  /// One spatial axis becomes two, as in ATen.
  static Shape with_height(Shape sizes) {
    if (sizes.size() == 3) sizes.insert(sizes.begin() + 2, 1);
    return sizes;
  }

  Tensor image(size_t k) const {
    Tensor x = c_.tensor(k);
    if (x.rank() < 3 || x.rank() > 5 || x.rank() != c_.tensor(1).rank())
      refuse("it has no batch axis");
    return x.rank() == 3 ? x.unsqueeze(2) : x;
  }

  /// One entry for each spatial axis. A single one stands for all.
  Shape setting(size_t k, Expr for_height) const {
    Shape list = c_[first_ + k].shape();
    size_t axes = c_.tensor(0).rank() - 2;
    if (list.size() == 1) list.resize(axes, list[0]);
    if (list.size() != axes) refuse("its settings do not match its axes");
    if (axes == 1) list.insert(list.begin(), for_height);
    return list;
  }

  /// Tensor cores and oneDNN both work channels-last, and would otherwise transpose each operand
  /// and result. Where neither applies, the user's layout stays.
  bool prefers_channels_last(bool is_depthwise) const {
    const Target& target = c_.decomposer.options.target(x_.device());
    int axes = c_.tensor(0).rank() - 2;
    bool uses_tensor_cores = is_half(x_.dtype()) ? target.capability >= 70 : target.has_mma_sync();
    bool is_faster = x_.dtype() != DType::f64 &&
                     (target.cuda ? uses_tensor_cores && (axes == 2 || !is_depthwise) : axes == 2);
    return is_faster || (axes > 1 && x_.dtype() != DType::f64 && is_channels_last(x_.value()));
  }

  Tensor node(Op op, Tensor a, Tensor b, const Shape& sizes) const {
    Node node{.op = op};
    node.arguments = {node.refer(a.value()), node.refer(b.value())};
    node.arguments.insert(node.arguments.end(), settings_.begin(), settings_.end());
    Type type{.dtype = a.dtype(), .device = a.device(), .sizes = sizes};
    return a.with(a.builder().single(std::move(node), dense(type, order_)));
  }

  const Call& c_;
  size_t first_; ///< The position of the stride. Padding, dilation, transposed, output padding and
                 ///< groups follow.
  bool is_transposed_;
  Tensor x_, w_;
  std::vector<Argument> settings_;
  Order order_;
};

} // namespace

void add_convolution(OperatorTable& t) {
  t.add("convolution.default", [](const Call& c) { return ConvolutionCall(c, false).output(); });
  t.add("convolution_backward.default",
        [](const Call& c) { return ConvolutionCall(c, true).gradients(); });
}

} // namespace hotpass
