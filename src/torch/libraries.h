#pragma once

#include "torch/frame.h"

namespace hotpass::torch {

/// A `cpu::ParallelFor` on torch's threads.
void parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context);

/// Runs a matrix product on the fastest library that takes it. With `Tuning::never`, no timing has
/// a say in that.
void multiply(Frame& frame, const Product& product, cuda::Tuning tuning);

void multiply(Frame& frame, const FusedProduct& product, const GroupedRoutine& routine,
              const cuda::GroupedProduct& kernel);

void attend(Frame& frame, const Attend& step, const AttentionRoutine& routine,
            const std::optional<cuda::Attention>& kernel);

} // namespace hotpass::torch
