#pragma once

#include "ops/tensor.h"

namespace hotpass {

struct Moments {
  Tensor mean;
  Tensor squares; ///< The sum of squared distances from the mean.
};

/// In two passes, so that a large mean does not swamp the variance.
inline Moments moments(Tensor x, const Order& axes) {
  Tensor mean = x.mean(axes);
  return {mean, ((x - mean) * (x - mean)).sum(axes)};
}

/// The number of elements that a reduction over `axes` takes in, as a 0-d tensor like `x`.
inline Tensor count(Tensor x, const Order& axes) {
  return x.number(product(pick(x.sizes(), axes)));
}

} // namespace hotpass
