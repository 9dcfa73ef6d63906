#pragma once

#include "cpu/llvm.h"
#include "kernel/kernel.h"

/// Scans (kernel/scan.h) over vectors.
namespace hotpass::cpu {

/// One vector for each member.
using Tuple = std::vector<Register>;

/// `later` combined with `earlier`, but as it is where `is_first` holds.
Tuple continue_scan(Function& f, const Kernel& combiner, const Register& is_first,
                    const Tuple& earlier, const Tuple& later);

/// Each lane combined with the lanes below it.
Tuple scan_lanes(Function& f, const Kernel& combiner, Tuple x, const Register& lane_numbers);

} // namespace hotpass::cpu
