#pragma once

#include "torch/frame.h"

namespace hotpass::torch {

/// Runs a matrix product on the fastest library that takes it.
void multiply(Frame& frame, const Product& product, cuda::Tuning tuning);

void multiply(Frame& frame, const FusedProduct& product, const GroupedRoutine& routine,
              const cuda::GroupedProduct& kernel);

void attend(Frame& frame, const Attend& step, const AttentionRoutine& routine,
            const std::optional<cuda::Attention>& kernel);

} // namespace hotpass::torch
