#pragma once

#include <nanobind/nanobind.h>

namespace hotpass {

/// Adds the planner behind `hotpass.shard`.
void bind_sharding(nanobind::module_& m);

} // namespace hotpass
