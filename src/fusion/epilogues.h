#pragma once

#include "fusion/plan.h"

namespace hotpass {

/// What a load or a store of an epilogue reaches, as a matrix with the epilogue's rows. Nothing if
/// strides cannot say that.
std::optional<Place> place_of(const Kernel& epilogue, const Instruction& access, Device device);

} // namespace hotpass
