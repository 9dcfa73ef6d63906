#pragma once

#include "torch/frame.h"

namespace hotpass::torch {

/// Runs a matrix product on the fastest library that takes it. With `may_tune`, the library may
/// choose its algorithm by timing.
void multiply(Frame& frame, const Product& product, bool may_tune);

void attend(Frame& frame, const Attend& step, const AttentionRoutine& routine,
            const cuda::Attention& kernel);

} // namespace hotpass::torch
