#include "bindings/sharding.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/runs.h"
#include "sharding/step.h"

namespace hotpass {
namespace {

using namespace nb::literals;
using namespace sharding;

// Plain data, so that one rank can pickle it for the others.
using PassTuple = std::pair<std::vector<int64_t>, std::vector<StopTuple>>;
using UnitTuple = std::tuple<int64_t, int64_t, int64_t, int, bool>;

Pass from_tuple(const PassTuple& tuple) {
  Pass pass{.bytes = tuple.first};
  for (const auto& [action, done, ready, needed] : tuple.second)
    pass.stops.push_back({action, done, ready, needed});
  return pass;
}

template <std::vector<Entry> Schedule::* member> auto entries(const Schedule& schedule) {
  std::vector<std::pair<std::string_view, int>> named;
  for (Entry entry : schedule.*member) named.emplace_back(name_of(entry.kind), entry.bucket);
  return named;
}

std::pair<PassTuple, PassTuple> describe_step(const Callable& forward, const Callable* backward,
                                              size_t saved_tensors, size_t saved_sizes,
                                              const std::vector<int>& input_units,
                                              const std::vector<int>& gradient_units, int device,
                                              const SymbolValues& sizes) {
  auto [first, second] = describe({forward.runner.program(),
                                   backward != nullptr ? &backward->runner.program() : nullptr,
                                   saved_tensors, saved_sizes, input_units, gradient_units},
                                  {device}, sizes);
  return {{first.bytes, to_tuples(first.stops)}, {second.bytes, to_tuples(second.stops)}};
}

Schedule plan_sharding(int stage, int ranks, const std::vector<UnitTuple>& units,
                       int64_t fixed_bytes, int64_t reduce_copies, const PassTuple& forward,
                       const PassTuple& backward, std::optional<int64_t> budget, bool offload) {
  Request request{.stage = stage,
                  .ranks = ranks,
                  .fixed_bytes = fixed_bytes,
                  .reduce_copies = reduce_copies,
                  .forward = from_tuple(forward),
                  .backward = from_tuple(backward),
                  .budget = budget,
                  .offload = offload};
  for (auto [bytes, gradient_bytes, state_bytes, kind, is_layer] : units)
    request.units.push_back({bytes, gradient_bytes, state_bytes, kind, is_layer});
  return plan(request);
}

} // namespace

void bind_sharding(nb::module_& m) {
  nb::class_<Schedule>(m, "Schedule")
      .def_ro("buckets", &Schedule::buckets)
      .def_prop_ro("forward", entries<&Schedule::forward>)
      .def_prop_ro("backward", entries<&Schedule::backward>)
      .def_prop_ro("repeat", entries<&Schedule::repeat>)
      .def_ro("peak_bytes", &Schedule::peak_bytes);
  m.def("describe_step", describe_step, "forward"_a, "backward"_a.none(), "saved_tensors"_a,
        "saved_sizes"_a, "input_units"_a, "gradient_units"_a, "device"_a, "sizes"_a);
  m.def("plan_sharding", plan_sharding, "stage"_a, "ranks"_a, "units"_a, "fixed_bytes"_a,
        "reduce_copies"_a, "forward"_a, "backward"_a, "budget"_a.none(), "offload"_a);
}

} // namespace hotpass
