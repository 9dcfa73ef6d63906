#include "bindings/runs.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "program/input_writes.h"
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
  Callable& callable;
  std::unique_ptr<runtime::Runner::Run> run;
  bool keeps = false; ///< Whether its last result is a `Kept`.
};

RunStyle style_of(const Callable& callable, bool keeps, std::vector<size_t> pauses = {}) {
  return {keeps, keeps && callable.waiting.use_count() > kFewWaiting, std::move(pauses)};
}

std::unique_ptr<Run> start(Callable& self, nb::list arguments, const std::vector<int>& late,
                           std::vector<size_t> pauses, bool keeps) {
  auto run = std::make_unique<runtime::Runner::Run>(self.runner, take_over(*self.host, arguments),
                                                    style_of(self, keeps, std::move(pauses)), late);
  return std::make_unique<Run>(Run{self, std::move(run), keeps});
}

std::unique_ptr<Run> speculate(Callable& self, const nb::list& arguments, bool keeps) {
  Items inputs = self.host->to_items(arguments);
  const nb::gil_scoped_release released;
  auto run = runtime::Runner::Run::speculate(self.runner, std::move(inputs), style_of(self, keeps));
  return run ? std::make_unique<Run>(Run{self, std::move(run), keeps}) : nullptr;
}

nb::list finish(Run& self) {
  Callable& callable = self.callable;
  std::unique_ptr<runtime::Kept> kept;
  nb::list results = unlocked(*callable.host, [&] {
    Items all = self.run->finish();
    if (self.keeps) {
      kept =
          std::make_unique<runtime::Kept>(callable.runner.program().keeping, all, callable.waiting);
    }
    return all;
  });
  if (kept) results.append(nb::cast(std::move(kept)));
  return results;
}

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
          "advance", [](Run& self, size_t action) { self.run->advance(action); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("take",
           [](Run& self, const std::vector<size_t>& results) {
             Items items;
             items.reserve(results.size());
             for (size_t result : results) items.push_back(self.run->take(result));
             return self.callable.host->to_python(std::move(items));
           })
      .def("confirm",
           [](Run& self, const nb::list& others) {
             self.run->confirm(self.callable.host->to_items(others));
           })
      .def("finish", &finish)
      .def_prop_ro("is_allocating", [](const Run& self) { return self.run->is_allocating(); })
      .def_prop_ro("written_inputs", [](const Run& self) {
        return inputs_written_by(self.callable.runner.program(), self.run->actions_begun());
      });

  const nb::class_<runtime::Kept> kept_class(m, "Kept");

  callable
      .def("run",
           [](Callable& self, nb::list arguments) {
             Items inputs = take_over(*self.host, arguments);
             return unlocked(*self.host, [&] { return self.runner.run(std::move(inputs)); });
           })
      .def(
          "run_with",
          [](Callable& self, runtime::Kept& kept, nb::list arguments, bool again) {
            Items inputs = kept.complete(take_over(*self.host, arguments), again);
            return unlocked(*self.host, [&] { return self.runner.run(std::move(inputs)); });
          },
          "kept"_a, "arguments"_a, "again"_a)
      .def_prop_ro("written_inputs",
                   [](const Callable& self) {
                     const Program& program = self.runner.program();
                     return inputs_written_by(program, program.actions.size());
                   })
      .def_prop_ro("inputs_written_early",
                   [](const Callable& self) {
                     const Program& program = self.runner.program();
                     return inputs_written_by(program, count_fallible_actions(program));
                   })
      .def_prop_ro("kept_inputs",
                   [](const Callable& self) { return self.runner.program().keeping.inputs; })
      .def_prop_ro("kept_count",
                   [](const Callable& self) {
                     return std::ranges::count(self.runner.program().keeping.is_kept, true);
                   })
      .def("start", &start, "arguments"_a, "late"_a = std::vector<int>(),
           "pauses"_a = std::vector<size_t>(), "keeps"_a = false, nb::keep_alive<0, 1>())
      .def("speculate", &speculate, "arguments"_a, "keeps"_a, nb::keep_alive<0, 1>())
      .def_prop_ro("speculative_inputs",
                   [](const Callable& self) {
                     const std::span<const int> positions = self.runner.speculative_inputs();
                     return std::vector(positions.begin(), positions.end());
                   })
      .def_prop_ro("speculative_draws",
                   [](const Callable& self) {
                     const SpeculativePrefix& prefix = self.runner.program().prefix;
                     return prefix.draws ? std::optional(prefix.device.cuda) : std::nullopt;
                   })
      .def_prop_ro("speculated", [](const Callable& self) { return self.runner.speculated(); })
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
