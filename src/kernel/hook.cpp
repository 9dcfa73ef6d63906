#include "kernel/hook.h"

#include "passes/placement.h"

namespace hotpass {

std::optional<Place> strided_place(const Kernel& hook, const Instruction& access, Device device) {
  Type type{.dtype = access.dtype, .device = device, .sizes = {hook.rows, hook.columns}};
  auto strided = as_strided({nullptr, {position_of(hook, access)}, 1}, type, {1});
  return strided ? std::optional(Place{access.buffer, *strided}) : std::nullopt;
}

} // namespace hotpass
