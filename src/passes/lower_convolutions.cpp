// Each operand is placed in the layout of the node's result. On a GPU, a channels-last node
// then stays, for cuDNN. The others become calls to ATen, which answers in the memory format of its
// operands. Two gradients of one convolution share such a call:
//
//     dx = convolution_input_gradient(g, w)     =>    dx, dw = aten.convolution_backward(g, x, w)
//     dw = convolution_weight_gradient(g, x)

#include "ir/convolution.h"
#include "passes/hoisting.h"
#include "passes/passes.h"
#include "passes/placement.h"

namespace hotpass {
namespace {

/// The weight gradient of the convolution that `node` is the input gradient of, or null.
const Node* weight_gradient_beside(const Node& node, const std::vector<Node*>& users,
                                   const Hoisting& hoisting) {
  Convolution own = Convolution::of(node);
  for (const Node* other : users) {
    if (other->op != Op::convolution_weight_gradient || other->value(0) != node.value(0) ||
        other->marks.backward != node.marks.backward)
      continue;
    Convolution theirs = Convolution::of(*other);
    if (own.input == theirs.input && own.weight == theirs.weight &&
        std::equal(node.arguments.begin() + 2, node.arguments.end(),
                   other->arguments.begin() + 2) &&
        hoisting.position(*other) > hoisting.position(node) &&
        hoisting.can_precede(other->value(1), node))
      return other;
  }
  return nullptr;
}

class ConvolutionLowering {
public:
  ConvolutionLowering(Rewriter& out, const Node& node)
      : out_(out), node_(node), convolution_(Convolution::of(node)), order_(memory_format(node)) {}

  bool is_for_cudnn(const Options& options) const {
    const Type& type = node_.type();
    const bool is_faster_in_aten = type.rank() == 5 && convolution_.is_depthwise();
    return options.target(type.device).cuda && type.dtype != DType::f64 && !is_faster_in_aten &&
           order_ == channels_last(type.rank());
  }

  void keep() {
    std::vector<Value*> operands = out_.operands_of(node_);
    for (Value*& operand : operands) operand = placed(operand);
    out_.replace(node_, out_.copy(node_, operands));
  }

  void forward(bool is_transposed) {
    const Convolution& c = convolution_;
    Shape surplus(c.stride.size(), 0); // The last positions of the input, which no window reaches.
    for (size_t k = 0; is_transposed && k < surplus.size(); ++k) {
      surplus[k] = c.input[k + 2] + 2 * c.padding[k] - (c.output[k + 2] - 1) * c.stride[k] -
                   (c.weight[k + 2] - 1) * c.dilation[k] - 1;
    }
    Node call{.name = "aten.convolution.default", .marks = node_.marks};
    call.arguments = {operand(call, node_.value(0)),
                      operand(call, node_.value(1)),
                      {},
                      c.stride,
                      c.padding,
                      c.dilation,
                      is_transposed,
                      surplus,
                      c.groups};
    out_.replace(node_, {out_.single(std::move(call), node_.type())});
  }

  /// `input_gradient` may be null.
  void backward(const Node* input_gradient, const Node& weight_gradient) {
    const Convolution& c = convolution_;
    const Type& weight = weight_gradient.type();
    Node call{.name = "aten.convolution_backward.default"};
    Argument gradient = operand(call, weight_gradient.value(0));
    Argument input = operand(call, weight_gradient.value(1));
    // For its own gradient, only the weight's sizes and strides are read.
    Argument filters =
        input_gradient != nullptr
            ? operand(call, input_gradient->value(1))
            : call.refer(placed(out_.constant(0.0, weight.dtype, weight.sizes, weight.device)));
    call.arguments = {gradient,
                      input,
                      filters,
                      {},
                      c.stride,
                      c.padding,
                      c.dilation,
                      false,
                      Shape(c.stride.size(), 0),
                      c.groups,
                      Argument::List{input_gradient != nullptr, true, false}};
    Type none{.kind = Type::none};
    Node& added = out_.add(
        std::move(call), {input_gradient != nullptr ? input_gradient->type() : none, weight, none});
    if (input_gradient != nullptr) out_.replace(*input_gradient, {&added.results[0]});
    out_.replace(weight_gradient, {&added.results[1]});
  }

private:
  /// If the result could be either, as one of 1 x 1 pixels could, channels-last has stride 1 there.
  static Order memory_format(const Node& node) {
    int rank = node.type().rank();
    return node.type().strides == dense_strides(node.type().sizes, channels_last(rank))
               ? channels_last(rank)
               : row_major(rank);
  }

  /// ATen tells the format by the strides, even by those of axes of size 1.
  Value* placed(Value* value) {
    Type type = dense(value->type, order_);
    auto accepts = [&](const Type& layout) { return same_layout(layout, type); };
    return out_.buffer(place(out_, value, accepts, order_), type);
  }

  Argument operand(Node& call, const Value* old) {
    Value* value = hoist(out_, old);
    out_.continue_from(node_);
    return call.refer(placed(value));
  }

  Rewriter& out_;
  const Node& node_;
  Convolution convolution_;
  Order order_;
};

} // namespace

Graph lower_convolutions(const Graph& graph, const Options& options) {
  auto users = users_of(graph);
  Hoisting hoisting(graph);
  return rewrite(graph, [&](Rewriter& out, const Node& node) {
    if (!is_convolution(node.op)) return false;
    if (out[&node.results[0]] != nullptr) return true;
    ConvolutionLowering lowering(out, node);
    if (lowering.is_for_cudnn(options)) {
      lowering.keep();
    } else if (node.op == Op::convolution) {
      lowering.forward(false);
    } else if (node.op == Op::convolution_weight_gradient) {
      lowering.backward(nullptr, node);
    } else if (const Node* other = weight_gradient_beside(node, users[node.value(0)], hoisting);
               other != nullptr && out[&other->results[0]] == nullptr) {
      lowering.backward(&node, *other);
    } else {
      lowering.forward(true);
    }
    return true;
  });
}

} // namespace hotpass
