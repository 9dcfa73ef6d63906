#include "ir/target.h"

namespace hotpass {

int Target::shared_bytes() const {
  constexpr struct {
    int capability, kib;
  } kLimits[] = {{70, 96},  {72, 96},   {75, 64},   {80, 163},  {87, 163},
                 {90, 227}, {100, 227}, {101, 227}, {103, 227}, {110, 227}};
  for (auto [known, kib] : kLimits) {
    if (known == capability) return kib << 10;
  }
  // Every card from Ampere on has at least this: sm_86, sm_89 and sm_120 have just that.
  return (has_mma_sync() ? 99 : 48) << 10;
}

} // namespace hotpass
