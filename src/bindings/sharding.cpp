#include "bindings/sharding.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/runs.h"
#include "bindings/signals.h"
#include "sharding/usage.h"

namespace hotpass {
namespace {

using namespace nb::literals;
using namespace sharding;

// Plain data, so that one rank can pickle it for the others.
using PassTuple = std::pair<std::vector<int64_t>, std::vector<StopTuple>>;
using PassTuples = std::pair<PassTuple, PassTuple>;
using UnitTuple = std::tuple<int64_t, int64_t, int64_t, int, bool, int>;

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

PassTuples describe_step(const Callable& forward, const Callable* backward, size_t saved_tensors,
                         size_t saved_sizes, const Usage& usage) {
  auto [first, second] = describe({forward.runner.program(),
                                   backward != nullptr ? &backward->runner.program() : nullptr,
                                   saved_tensors, saved_sizes},
                                  usage);
  return {{first.bytes, to_tuples(first.stops)}, {second.bytes, to_tuples(second.stops)}};
}

Request with_passes(Request request, const PassTuples& passes) {
  request.forward = from_tuple(passes.first);
  request.backward = from_tuple(passes.second);
  return request;
}

} // namespace

void bind_sharding(nb::module_& m) {
  nb::class_<Schedule>(m, "Schedule")
      .def_ro("buckets", &Schedule::buckets)
      .def_prop_ro("forward", entries<&Schedule::forward>)
      .def_prop_ro("backward", entries<&Schedule::backward>)
      .def_prop_ro("repeat", entries<&Schedule::repeat>)
      .def_ro("resident_bytes", &Schedule::resident_bytes)
      .def_ro("bytes", &Schedule::bytes)
      .def_ro("peak_bytes", &Schedule::peak_bytes);

  nb::class_<Usage>(m, "Usage")
      .def(
          "__init__",
          [](Usage* self, std::vector<int> inputs, std::vector<int> gradients, int device,
             SymbolValues sizes) {
            new (self) Usage{std::move(inputs), std::move(gradients), {device}, std::move(sizes)};
          },
          "input_units"_a, "gradient_units"_a, "device"_a, "sizes"_a);
  m.def("describe_step", describe_step, "forward"_a, "backward"_a.none(), "saved_tensors"_a,
        "saved_sizes"_a, "usage"_a);

  nb::class_<Request>(m, "Request")
      .def(
          "__init__",
          [](Request* self, int zero_stage, const std::vector<UnitTuple>& units,
             int64_t fixed_bytes, int64_t reduce_copies, bool offload) {
            new (self) Request{.zero_stage = zero_stage,
                               .fixed_bytes = fixed_bytes,
                               .reduce_copies = reduce_copies,
                               .offload = offload};
            for (auto [bytes, gradient_bytes, state_bytes, kind, is_layer, ranks] : units)
              self->units.push_back({bytes, gradient_bytes, state_bytes, kind, is_layer, ranks});
          },
          "zero_stage"_a, "units"_a, "fixed_bytes"_a, "reduce_copies"_a, "offload"_a)
      .def(
          "fit",
          [](const Request& self, Compilation& compilation, const Usage& usage, int64_t budget) {
            fit(compilation, usage, self, budget);
          },
          Unlocked())
      .def("overlapped_peak",
           [](const Request& self, const PassTuples& passes) {
             return overlapped_peak(with_passes(self, passes));
           })
      .def("least_peak",
           [](const Request& self, const PassTuples& passes) {
             return least_peak(with_passes(self, passes));
           })
      .def(
          "plan",
          [](const Request& self, const PassTuples& passes, std::optional<int64_t> budget) {
            Request request = with_passes(self, passes);
            request.budget = budget;
            return plan(request);
          },
          "passes"_a, "budget"_a.none());
}

} // namespace hotpass
