#include "ir/convolution.h"

namespace hotpass {

Convolution Convolution::of(const Node& node) {
  const Shape& first = node.value(0)->type.sizes;
  const Shape& second = node.value(1)->type.sizes;
  const Shape& result = node.type().sizes;
  bool is_forward = node.op == Op::convolution;
  bool gives_weight = node.op == Op::convolution_weight_gradient;
  return {.input = is_forward     ? first
                   : gives_weight ? second
                                  : result,
          .weight = gives_weight ? result : second,
          .output = is_forward ? result : first,
          .stride = node.arguments[2].shape(),
          .padding = node.arguments[3].shape(),
          .dilation = node.arguments[4].shape(),
          .groups = node.arguments[5].as<Expr>()};
}

bool is_convolution(Op op) {
  return op == Op::convolution || op == Op::convolution_input_gradient ||
         op == Op::convolution_weight_gradient;
}

Order channels_last(int rank) {
  Order order = row_major(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

bool is_channels_last(const Value* image) {
  const std::vector<int64_t>& strides = image->source_strides;
  if (strides.size() < 4 || strides[1] == 0) return false;
  auto is_inside = [&](int64_t stride) { return stride != 0 && stride <= strides[1]; };
  return std::none_of(strides.begin() + 2, strides.end(), is_inside) &&
         *std::max_element(strides.begin() + 2, strides.end()) != 0;
}

} // namespace hotpass
