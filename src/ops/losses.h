#pragma once

#include "ops/call.h"

namespace hotpass {

/// For a call of `nll_loss_backward`, the gradient that each row gets at its target class.
Tensor nll_row_gradient(const Call& c);

} // namespace hotpass
