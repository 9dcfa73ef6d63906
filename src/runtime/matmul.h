#pragma once

#include "runtime/frame.h"

namespace hotpass::runtime {

/// A `cpu::ParallelFor` on torch's threads.
void parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context);

/// Runs a matmul on the fastest library that takes it. With `Tuning::never`, no timing has
/// a say in that.
void multiply(Frame& frame, const Product& product, cuda::Tuning tuning);

void multiply(Frame& frame, const FusedProduct& product, const GroupedRoutine& routine,
              const cuda::GroupedProduct& kernel);

/// Takes the kernels of an action one by one, to launch them or to put them into a graph.
using KernelSink = std::function<void(const cuda::KernelCall&)>;

/// Without a `kernel`, it runs on the CPU and `sink` gets nothing.
void attend(Frame& frame, const Attend& step, const AttentionRoutine& routine,
            const std::optional<cuda::Attention>& kernel, const KernelSink& sink);

} // namespace hotpass::runtime
