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
  const std::vector<int64_t>& steps = image->steps;
  if (steps.size() < 4 || steps[1] == 0) return false;
  auto is_inside = [&](int64_t step) { return step != 0 && step <= steps[1]; };
  return std::none_of(steps.begin() + 2, steps.end(), is_inside) &&
         *std::max_element(steps.begin() + 2, steps.end()) != 0;
}

} // namespace hotpass
