#pragma once

#include "program/program.h"

namespace hotpass {

/// The huge buffers on a GPU, such as logits, whose memory a forward takes from torch before it
/// starts, the largest first. Otherwise a small buffer may be cut from the free block that the last
/// step has left for one, and torch then asks the driver for another.
///
/// None of them adds to the program's peak.
std::vector<Allocation> find_reservations(const Program& forward);

} // namespace hotpass
