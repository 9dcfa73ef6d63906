#pragma once

#include <nanobind/nanobind.h>

#include "runtime/host.h"

namespace hotpass {

namespace nb = nanobind;

/// The host as a Python object: `hotpass._runtime.host.Host`. Conversions need the GIL.
class PythonHost : public runtime::Host {
public:
  explicit PythonHost(const nb::object& host);
  ~PythonHost() override;

  std::vector<void*> load(std::span<const Routine* const> routines) override;
  void compile_in_background(std::span<const Routine* const> routines) override;
  std::string schema(const std::string& name) override;
  std::vector<runtime::Item> call(const std::string& name,
                                  const runtime::Arguments& arguments) override;
  runtime::Item object(int index) override;

  std::vector<runtime::Item> to_items(const nb::list& values) const;
  nb::list to_python(std::vector<runtime::Item> items) const;

private:
  nb::object to_python(const Argument& argument, const runtime::Arguments& arguments,
                       const nb::list& operands) const;
  bool is_tensor(nb::handle value) const;

  struct Objects {
    nb::object host, tensor_type, to_capsules, from_capsules;
  };
  std::unique_ptr<Objects> python_;
};

} // namespace hotpass
