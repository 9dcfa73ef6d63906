// A convolution whose windows do not overlap is a GEMM over a view of its input, with a row for
// each window. That takes in 1 x 1 convolutions of any stride, and patch embeddings:
//
//     y = convolution(x, w)                          y = view(matmul(patches(x), w.T))
//     dx = convolution_input_gradient(g, w)     =>   dx = view(matmul(rows(g), w))
//     dw = convolution_weight_gradient(g, x)         dw = view(matmul(rows(g).T, patches(x)))
//
// Where a stride skips pixels, the zeros in `dx` are a condition of that view, and never stored.

#include "ir/convolution.h"
#include "ops/matmul.h"
#include "passes/hoisting.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

bool has_disjoint_windows(const Convolution& c) {
  for (size_t k = 0; k < c.stride.size(); ++k) {
    Expr taps = c.weight[k + 2];
    if (c.padding[k] != 0 || (taps != 1 && c.dilation[k] != 1) ||
        !proves_nonneg(c.stride[k] - taps))
      return false;
  }
  return c.groups == 1;
}

/// On a GPU, f32 convolutions and matmuls each have a TF32 setting of their own. On a CPU, oneDNN
/// would reorder the weight at each call.
bool gains_as_matmul(const Type& type, const Options& options) {
  return options.target(type.device).cuda ? is_half(type.dtype) : type.dtype == DType::f32;
}

/// The matrices of one convolution. Their rows are (batch, window...) or filters, and their columns
/// are filters or (channel, tap...), in the order in which the input has those in memory.
class Matrices {
public:
  Matrices(Convolution convolution, bool is_channels_last)
      : c_(std::move(convolution)), images_(channels_last(c_.rank())),
        windows_(images_.begin(), images_.end() - 1),
        taps_(is_channels_last ? images_ : row_major(c_.rank())) {
    taps_.erase(taps_.begin());
  }

  Tensor patches(Tensor input) const {
    Shape sizes{rows(), columns()};
    Shape window = unflatten(coordinates(sizes)[0], c_.output, windows_);
    Shape map = unflatten(coordinates(sizes)[1], c_.weight, taps_);
    map[0] = window[0];
    for (int k = 2; k < c_.rank(); ++k) map[k] = map[k] + window[k] * c_.stride[k - 2];
    return input.view(sizes, map);
  }

  Tensor from_patches(Tensor matrix) const {
    Shape window = coordinates(c_.input);
    Shape tap = window;
    Expr is_read = 1;
    for (int k = 2; k < c_.rank(); ++k) {
      tap[k] = tap[k] % c_.stride[k - 2];
      window[k] = window[k] / c_.stride[k - 2];
      is_read = is_read * less(tap[k], c_.weight[k]) * less(window[k], c_.output[k]);
      if (c_.weight[k] == 1) tap[k] = 0;
    }
    return matrix.view(
        c_.input, {flatten(window, c_.output, windows_), flatten(tap, c_.weight, taps_)}, is_read);
  }

  Tensor filters(Tensor weight) const {
    Shape sizes{c_.weight[0], columns()};
    Shape map = unflatten(coordinates(sizes)[1], c_.weight, taps_);
    map[0] = coordinates(sizes)[0];
    return weight.view(sizes, map);
  }

  Tensor from_filters(Tensor matrix) const {
    Shape at = coordinates(c_.weight);
    return matrix.view(c_.weight, {at[0], flatten(at, c_.weight, taps_)});
  }

  Tensor pixels(Tensor output) const {
    return output.permute(images_).reshape({rows(), c_.output[1]});
  }

  Tensor from_pixels(Tensor matrix) const {
    Shape at = coordinates(c_.output);
    return matrix.view(c_.output, {flatten(at, c_.output, windows_), at[1]});
  }

private:
  static Expr flatten(const Shape& at, const Shape& sizes, const Order& axes) {
    return dot(pick(at, axes), dense_strides(pick(sizes, axes)));
  }
  Expr rows() const { return product(pick(c_.output, windows_)); }
  Expr columns() const { return product(pick(c_.weight, taps_)); }

  Convolution c_;
  Order images_, windows_, taps_;
};

} // namespace

Graph convolutions_to_matmuls(const Graph& graph, const Options& options) {
  auto users = users_of(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (!is_convolution(node.op) || !gains_as_matmul(node.type(), options) ||
        !has_disjoint_windows(Convolution::of(node)))
      return false;
    Tensor a(out, out[node.value(0)]);
    Tensor b(out, out[node.value(1)]);
    const Value* input = node.op == Op::convolution                   ? a.value()
                         : node.op == Op::convolution_weight_gradient ? b.value()
                                                                      : &node.results[0];
    Matrices m(Convolution::of(node), is_channels_last(input));
    auto multiply = [&](Tensor x, Tensor y) {
      Tensor result = matmul(x, y, {}, a.dtype());
      result.value()->node->marks.save |= node.marks.save;
      return result;
    };
    Tensor result;
    if (node.op == Op::convolution) {
      result = m.from_pixels(multiply(m.patches(a), m.filters(b).transpose(0, 1)));
    } else if (node.op == Op::convolution_input_gradient) {
      result = m.from_patches(multiply(m.pixels(a), m.filters(b)));
    } else {
      result = m.from_filters(multiply(m.pixels(a).transpose(0, 1), m.patches(b)));
    }
    replace_keeping_layout(out, node, result.value(), users[&node.results[0]]);
    return true;
  });
}

} // namespace hotpass
