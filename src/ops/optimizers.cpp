// The step of an optimizer, which the front end keeps whole.

#include "ops/table.h"

namespace hotpass {
namespace {

enum AdamArgument : uint8_t {
  parameters,
  gradients,
  means,
  squares,
  steps,
  rate,
  beta1,
  beta2,
  epsilon,
  decay,
  decoupled,
  maximize,
};

/// Stored, so that no thread of the update does arithmetic in f64.
Tensor factor(Tensor number, DType dtype) {
  Tensor rounded = number.to(dtype);
  return constant_of(rounded.value()) ? rounded : rounded.stored();
}

Results adam(const Call& c) {
  std::vector<std::vector<Tensor>> lists;
  for (size_t k = parameters; k <= steps; ++k) {
    lists.push_back(c.tensors(k));
    if (lists[k].size() != lists[0].size()) refuse("its lists differ");
  }
  size_t count = lists[0].size();
  Results results(4 * count);
  for (size_t k = 0; k < count; ++k) {
    Tensor p = lists[parameters][k].widen();
    DType dtype = p.dtype();
    auto setting = [&](size_t argument) { return c.tensor(argument).to(DType::f64); };
    auto rounded = [&](Tensor number) { return factor(number, dtype); };
    if (c.out(3 * count + k).device != p.device()) refuse("a step count is on another device");
    Tensor step = lists[steps][k] + 1;
    Tensor time = step.to(DType::f64);
    auto correction = [&](size_t beta) { return 1 - apply(Math::pow, {setting(beta), time}); };
    Tensor stride = rounded(setting(rate) / correction(beta1));
    Tensor unbias = rounded(1 / sqrt(correction(beta2)));

    Tensor g = lists[gradients][k].to(dtype);
    if (c.flag(maximize)) g = -g;
    if (c.has(decay) && c.flag(decoupled)) p = p * rounded(1 - setting(rate) * setting(decay));
    if (c.has(decay) && !c.flag(decoupled)) g = g + p * rounded(setting(decay));
    Tensor m = lists[means][k].to(dtype);
    Tensor v = lists[squares][k].to(dtype);
    m = (m + (g - m) * rounded(1 - setting(beta1))).to(lists[means][k].dtype());
    v = (v * rounded(setting(beta2)) + g * g * rounded(1 - setting(beta2)))
            .to(lists[squares][k].dtype());
    results[k] =
        p - stride * m.to(dtype) / (sqrt(v.to(dtype)) * unbias + rounded(setting(epsilon)));
    results[count + k] = m;
    results[2 * count + k] = v;
    results[3 * count + k] = step;
  }
  return results;
}

} // namespace

void add_optimizers(OperatorTable& t) { t.add("hotpass.adam", adam); }

} // namespace hotpass
