#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/describe.h"
#include "bindings/runs.h"
#include "bindings/sharding.h"
#include "bindings/signals.h"
#include "cuda/driver/nvrtc.h"
#include "ir/text.h"
#include "ops/table.h"
#include "passes/passes.h"
#include "program/compilation.h"

namespace hotpass {
namespace {

using namespace nb::literals;

using Dump = std::function<void(std::string_view stage, const std::string& text)>;

/// The text after the named passes, or after all of them.
std::string run_passes(const std::string& text, const Options& options,
                       const std::optional<std::vector<std::string>>& names) {
  Module module = parse_module(text);
  if (module.functions.size() == 1) module.functions[0].name = "main"; // Such as a dumped half.
  if (!names) return to_string(optimize(module, options));
  Graph graph = inline_calls(module);
  for (const std::string& name : *names) graph = run_pass(name, graph, options);
  return to_string(graph);
}

void bind_compiler(nb::module_& m) {
  nb::class_<Target>(m, "Target")
      .def(nb::init<bool, int, int, int, int>(), "cuda"_a, "capability"_a = 0, "processors"_a = 1,
           "vector_bytes"_a = 16, "cache_bytes"_a = 0)
      .def_ro("cuda", &Target::cuda)
      .def_ro("capability", &Target::capability)
      .def_prop_ro("has_float8", &Target::has_float8)
      .def_ro("processors", &Target::processors)
      .def_ro("vector_bytes", &Target::vector_bytes);

  nb::enum_<Optimization>(m, "Optimization")
      .value("WRITTEN_ATTENTION", Optimization::written_attention)
      .value("CROSS_LAYER_FUSION", Optimization::cross_layer_fusion)
      .value("CUDA_GRAPHS", Optimization::cuda_graphs)
      .value("RESERVATIONS", Optimization::reservations);

  nb::class_<Options>(m, "Options")
      .def(nb::init<std::map<int, Target>, bool, bool, bool, bool, bool, std::set<Optimization>>(),
           "targets"_a, "deterministic"_a = false, "verify"_a = false, "float8"_a = false,
           "float8_overflows"_a = false, "expects_tf32"_a = false,
           "skipped"_a = std::set<Optimization>())
      .def("skip", skip);

  nb::class_<MemoryPlan>(m, "MemoryPlan")
      .def("peak", [](const MemoryPlan& self, int device,
                      const SymbolValues& sizes) { return self.peak({device}, sizes); })
      .def("input_bytes", [](const MemoryPlan& self, int device, const SymbolValues& sizes) {
        return self.input_bytes({device}, sizes);
      });

  nb::class_<Program>(m, "Program")
      .def_ro("listing", &Program::listing)
      .def_prop_ro("calls",
                   [](const Program& program) {
                     std::vector<std::string> names;
                     for (const Action& action : program.actions) {
                       if (const auto* call = std::get_if<TorchCall>(&action.work))
                         names.push_back(call->node->name);
                     }
                     return names;
                   })
      .def(
          "sources",
          [](const Program& program, bool general) {
            std::map<std::string, std::string> sources;
            for (const auto& routine : program.routines) {
              std::string key = routine->name;
              for (int k = 2; sources.contains(key); ++k) key = str(routine->name, '.', k);
              sources[key] =
                  general && routine->write ? routine->write(Variant::general) : routine->text;
            }
            return sources;
          },
          "general"_a = false);

  nb::class_<Compilation>(m, "Compilation")
      .def(
          "__init__",
          [](Compilation* self, const std::string& text, const Options& options,
             const std::optional<Dump>& dump) {
            Observer observe = [&](std::string_view stage, const Graph& graph) {
              (*dump)(stage, to_string(graph));
            };
            new (self) Compilation(text, options, dump ? observe : nullptr);
          },
          "text"_a, "options"_a, "dump"_a = nb::none(), Unlocked())
      .def_prop_ro("saved_tensors", &Compilation::saved_tensors)
      .def_prop_ro("saved_sizes", &Compilation::saved_sizes)
      .def_prop_ro("likely_missing", &Compilation::likely_missing)
      .def_prop_ro("draws", &Compilation::draws)
      .def_prop_ro("streams", &Compilation::streams)
      .def_prop_ro("draws_in_attention", &Compilation::draws_in_attention)
      .def("memory", &Compilation::memory, Unlocked())
      .def(
          "recompute_from_weights",
          [](Compilation& self, const std::vector<int>& positions) {
            self.recompute_from_weights(positions);
          },
          Unlocked())
      .def(
          "fit",
          [](Compilation& self, int device, int64_t bytes, const SymbolValues& sizes) {
            return self.fit({{device}, bytes, sizes});
          },
          Unlocked())
      .def(
          "forward",
          [](const Compilation& self) { return std::make_unique<Program>(self.forward()); },
          Unlocked())
      .def(
          "backward",
          [](const Compilation& self, const std::vector<bool>& missing) {
            return std::make_unique<Program>(self.backward(missing));
          },
          Unlocked())
      .def(
          "accumulating_backward",
          [](const Compilation& self, const std::vector<bool>& missing,
             const std::vector<size_t>& positions) {
            return std::make_unique<Program>(self.accumulating_backward(missing, positions));
          },
          Unlocked());

  nb::class_<Callable> runner(m, "Runner", nb::is_weak_referenceable());
  runner.def(
      "__init__",
      [](Callable* self, Program& program, const nb::object& host) {
        new (self) Callable(std::move(program), host);
      },
      "program"_a, "host"_a);
  bind_runs(m, runner);
  runner.def_prop_ro("runs", [](const Callable& self) { return self.runner.runs(); });
  runner.def_prop_ro("replayed", [](const Callable& self) { return self.runner.replayed(); });
  m.def(
      "describe",
      [](const Compilation& compilation, const Callable& forward, const Callable* backward) {
        return describe(compilation, forward.runner,
                        backward != nullptr ? &backward->runner : nullptr);
      },
      "compilation"_a, "forward"_a, "backward"_a.none());

  m.def("run_passes", run_passes, "text"_a, "options"_a, "names"_a = nb::none(), Unlocked());
  m.def("has_rule", [](std::string_view name) { return operators().find(name) != nullptr; });
}

void bind_cuda(nb::module_& m) {
  nb::class_<cuda::Nvrtc>(m, "Nvrtc")
      .def(nb::init<const std::string&>())
      .def("version", &cuda::Nvrtc::version)
      .def("architectures", &cuda::Nvrtc::architectures)
      .def("compile", [](const cuda::Nvrtc& self, const std::string& source,
                         const std::string& architecture, const std::vector<std::string>& options) {
        std::string image;
        {
          nb::gil_scoped_release unlocked;
          image = self.compile(source, architecture, options);
        }
        return nb::bytes(image.data(), image.size());
      });

  // A module is never unloaded, so its address is all that Python needs to keep.
  m.def("load_module", [](int device, const nb::bytes& image) {
    return reinterpret_cast<uintptr_t>(new cuda::Module(device, {image.c_str(), image.size()}));
  });
}

} // namespace
} // namespace hotpass

NB_MODULE(_core, m) {
  nanobind::set_leak_warnings(false); // Torch's caches hold compiled graphs until the process ends.
  // For a bad index, some of torch's operators raise the one and some the other.
  const nanobind::tuple bases = nanobind::make_tuple(nanobind::handle(PyExc_IndexError),
                                                     nanobind::handle(PyExc_RuntimeError));
  const nanobind::exception<hotpass::IndexError> out_of_range(m, "OutOfRangeError", bases);
  hotpass::bind_compiler(m);
  hotpass::bind_cuda(m);
  hotpass::bind_sharding(m);
}
