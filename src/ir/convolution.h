#pragma once

#include "ir/graph.h"

namespace hotpass {

/// The three convolution nodes are the three partial derivatives of one sum over an input
/// [batch, channel, position...], a weight [filter, channel of a group, tap...] and an output
/// [batch, filter, position...]. Each takes two of those, and gives the third:
///
///     convolution(input, weight, stride, padding, dilation, groups)
///     convolution_input_gradient(output, weight, ...)
///     convolution_weight_gradient(output, input, ...)
///
/// They have two or three spatial axes. A transposed convolution is an input gradient.
struct Convolution {
  Shape input, weight, output; ///< Their sizes.
  Shape stride, padding, dilation;
  Expr groups;

  static Convolution of(const Node& node);
  int rank() const { return static_cast<int>(input.size()); }
  Expr multiply_adds() const {
    return product(output) * product({weight.begin() + 1, weight.end()});
  }
  bool is_depthwise() const { return groups != 1 && groups == input[1]; }
};

bool is_convolution(Op op);

/// The order of the axes of an image whose channels are innermost.
Order channels_last(int rank);
/// Whether the channels of a value with several pixels and several channels are innermost.
bool is_channels_last(const Value* image);

} // namespace hotpass
