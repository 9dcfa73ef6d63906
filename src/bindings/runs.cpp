#include "bindings/runs.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "runtime/kept.h"

namespace hotpass {
namespace {

using namespace nb::literals;
using Items = std::vector<runtime::Item>;

constexpr int kFewWaiting = 4;

/// Empties `arguments`, so that each can be freed after its last use.
Items take_over(const PythonHost& host, nb::list& arguments) {
  Items items = host.to_items(arguments);
  arguments.clear();
  return items;
}

template <class Work> nb::list unlocked(const PythonHost& host, const Work& work) {
  Items items;
  {
    nb::gil_scoped_release released;
    items = work();
  }
  return host.to_python(std::move(items));
}

struct Run {
  Run(Callable& callable, Items inputs, const std::vector<int>& late, std::vector<size_t> pauses)
      : host(*callable.host),
        run(callable.runner, std::move(inputs), {.pauses = std::move(pauses)}, late) {}

  const PythonHost& host;
  runtime::Runner::Run run;
};

} // namespace

std::vector<StopTuple> to_tuples(const std::vector<Stop>& stops) {
  std::vector<StopTuple> tuples;
  tuples.reserve(stops.size());
  for (const Stop& stop : stops)
    tuples.emplace_back(stop.action, stop.done, stop.ready, stop.needed);
  return tuples;
}

void bind_runs(nb::module_& m, nb::class_<Callable>& callable) {
  nb::class_<Run>(m, "Run")
      .def(
          "advance", [](Run& self, size_t action) { self.run.advance(action); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("take",
           [](Run& self, const std::vector<size_t>& results) {
             Items items;
             items.reserve(results.size());
             for (size_t result : results) items.push_back(self.run.take(result));
             return self.host.to_python(std::move(items));
           })
      .def("finish",
           [](Run& self) { return unlocked(self.host, [&] { return self.run.finish(); }); });

  const nb::class_<runtime::Kept> kept_class(m, "Kept");

  callable
      .def("run",
           [](Callable& self, nb::list arguments) {
             Items inputs = take_over(*self.host, arguments);
             return unlocked(*self.host, [&] { return self.runner.run(std::move(inputs)); });
           })
      .def("run_and_keep",
           [](Callable& self, nb::list arguments) {
             Items inputs = take_over(*self.host, arguments);
             std::unique_ptr<runtime::Kept> kept;
             const RunStyle style{.keeps = true,
                                  .is_one_of_many = self.waiting.use_count() > kFewWaiting};
             nb::list results = unlocked(*self.host, [&] {
               Items all = runtime::Runner::Run(self.runner, std::move(inputs), style).finish();
               kept = std::make_unique<runtime::Kept>(self.runner.program().keeping, all,
                                                      self.waiting);
               return all;
             });
             results.append(nb::cast(std::move(kept)));
             return results;
           })
      .def(
          "run_with",
          [](Callable& self, runtime::Kept& kept, nb::list arguments, bool again) {
            Items inputs = kept.complete(take_over(*self.host, arguments), again);
            return unlocked(*self.host, [&] { return self.runner.run(std::move(inputs)); });
          },
          "kept"_a, "arguments"_a, "again"_a)
      .def_prop_ro("kept_inputs",
                   [](const Callable& self) { return self.runner.program().keeping.inputs; })
      .def_prop_ro("kept_count",
                   [](const Callable& self) {
                     return std::ranges::count(self.runner.program().keeping.is_kept, true);
                   })
      .def(
          "start",
          [](Callable& self, nb::list arguments, const std::vector<int>& late,
             std::vector<size_t> pauses) {
            return std::make_unique<Run>(self, take_over(*self.host, arguments), late,
                                         std::move(pauses));
          },
          "arguments"_a, "late"_a, "pauses"_a = std::vector<size_t>(), nb::keep_alive<0, 1>())
      .def("stops",
           [](const Callable& self, const std::vector<int>& inputs,
              const std::vector<int>& results) {
             return to_tuples(place_stops(self.runner.program(), inputs, results));
           })
      .def_prop_ro("result_count", [](const Callable& self) {
        return self.runner.program().graph->outputs().size();
      });
}

} // namespace hotpass
