#include "templates/attention/hooks.h"

#include <cmath>

#include "ir/attention.h"
#include "kernel/formula.h"

namespace hotpass {
namespace {

using A = AttentionArgument;

Id input(KernelBuilder& out, AttentionHooks::Input which) {
  return out.add({.code = Code::input,
                  .dtype = which < AttentionHooks::score ? DType::i32 : DType::f32,
                  .buffer = which});
}

Kernel with_safe_indices(const Kernel& hook, size_t position) {
  KernelBuilder out(hook.rows, hook.columns);
  out.splice(hook, hook.row(), hook.column(), [&](Id, Instruction& i) -> std::optional<Id> {
    if (i.code != Code::require) return std::nullopt;
    Id& holds = i.operands[0];
    Id& value = i.operands[1];
    value = out.math(Math::where, i.dtype, holds, value, out.constant(int64_t{0}, i.dtype));
    if (position == A::score_mod_backward) return value;
    if (position == A::mask_mod) return std::nullopt;
    const Id is_hidden = out.math(Math::eq, DType::boolean, input(out, AttentionHooks::score),
                                  out.constant(-INFINITY, DType::f32));
    holds = out.math(Math::bit_or, DType::boolean, holds, is_hidden);
    return std::nullopt;
  });
  return pruned(out.kernel);
}

int number_of(const Place& place, std::vector<Place>& captures) {
  auto known = std::ranges::find_if(captures, [&](const Place& other) {
    return other.buffer == place.buffer && other.type == place.type;
  });
  if (known == captures.end()) known = captures.insert(known, place);
  return static_cast<int>(known - captures.begin());
}

std::optional<Kernel> make_hook(const ClaimedNode& claimed, size_t position,
                                std::vector<Place>& captures) {
  const Node& node = claimed.node;
  if (position >= node.arguments.size() || node.arguments[position].is_none()) return std::nullopt;
  const auto& list = node.arguments[position].as<Argument::List>();
  const Graph& region = *list.at(0).as<Argument::Region>().graph;
  const std::vector<Value*> parameters = region.parameters();
  const size_t inputs = position == A::mask_mod ? 0 : position == A::score_mod ? 1 : 2;
  HOTPASS_CHECK(parameters.size() == inputs + list.size() - 1,
                "a region of attention has other parameters than it is given");
  PerValue<Place> places(region);
  for (size_t k = inputs; k < parameters.size(); ++k) {
    const Place place = claimed.place(list[1 + k - inputs]);
    places[parameters[k]] = {number_of(place, captures), place.type};
    places[parameters[k]].type.offset = 0;
  }

  const Shape& q = node.value(A::q)->type.sizes;
  FormulaWriter out(places, q[2], node.value(A::k)->type.sizes[2]);
  const Shape at{Expr::variable(kFirstLoaded + input(out, AttentionHooks::batch), q[0]),
                 Expr::variable(kFirstLoaded + input(out, AttentionHooks::head), q[1]),
                 out.kernel.row(), out.kernel.column()};
  for (size_t k = 0; k < inputs; ++k)
    out.bind(parameters[k], at,
             input(out, k == 0 ? AttentionHooks::score : AttentionHooks::gradient));
  std::vector<Id> results;
  for (const Argument& result : region.outputs())
    results.push_back(out.element(region.finish().value(result), at));
  for (int k = 0; k < std::ssize(results); ++k) out.store(k, 0, results[k], Level::element);
  return with_safe_indices(out.kernel, position);
}

} // namespace

AttentionHooks::AttentionHooks(const ClaimedNode& claimed) {
  for (int position : claimed.node.inplace)
    sums.push_back(claimed.node.value(position)->type.numel());
  mask_mod = make_hook(claimed, A::mask_mod, captures);
  score_mod = make_hook(claimed, A::score_mod, captures);
  score_mod_backward = make_hook(claimed, A::score_mod_backward, captures);
}

} // namespace hotpass
