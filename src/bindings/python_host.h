#pragma once

#include <nanobind/nanobind.h>

#include "torch/host.h"

namespace hotpass {

namespace nb = nanobind;

/// The host as a Python object: `hotpass._host.Host`. Conversions need the GIL.
class PythonHost : public torch::Host {
public:
  explicit PythonHost(const nb::object& host);
  ~PythonHost() override;

  std::vector<void*> load(const std::vector<Source>& sources) override;
  std::string schema(const std::string& name) override;
  std::vector<torch::Item> call(const std::string& name,
                                const torch::Arguments& arguments) override;
  torch::Item object(int index) override;

  torch::Item to_item(nb::handle value) const;
  nb::object to_python(torch::Item item) const;

private:
  nb::object to_python(const Argument& argument, const torch::Arguments& arguments) const;
  void flatten(nb::handle value, std::vector<torch::Item>& items) const;

  struct Objects {
    nb::object host, tensor_type, to_capsule, from_capsule;
  };
  std::unique_ptr<Objects> python_;
};

} // namespace hotpass
