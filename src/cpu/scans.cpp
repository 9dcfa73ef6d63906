#include "cpu/scans.h"

#include "cpu/arithmetic.h"

namespace hotpass::cpu {

Tuple continue_scan(Function& f, const hotpass::Kernel& combiner, const Register& is_first,
                    const Tuple& earlier, const Tuple& later) {
  Tuple results = later;
  std::vector<Register> values;
  for (const Instruction& i : combiner.code) {
    std::vector<Register> operands;
    for_each_input(i, [&](Id id) { operands.push_back(values[id]); });
    Register& value = values.emplace_back();
    const auto count = std::ssize(later);
    switch (i.code) {
    case Code::constant: value = constant(i.number, i.dtype, later[0].lanes); break;
    case Code::input: value = (i.buffer < count ? earlier : later)[i.buffer % count]; break;
    case Code::math: value = apply(f, i.math, i.dtype, operands); break;
    default: results[i.buffer] = f.select(is_first, later[i.buffer], operands[1]);
    }
  }
  return results;
}

Tuple scan_lanes(Function& f, const hotpass::Kernel& combiner, Tuple x,
                 const Register& lane_numbers) {
  for (int gap = 1; gap < lane_numbers.lanes; gap *= 2) {
    Tuple below;
    for (const Register& member : x)
      below.push_back(f.shuffle(member, member, [&](int k) { return k < gap ? k : k - gap; }));
    const Register is_first = f.compare("icmp slt", lane_numbers, constant_like(lane_numbers, gap));
    x = continue_scan(f, combiner, is_first, below, x);
  }
  return x;
}

} // namespace hotpass::cpu
