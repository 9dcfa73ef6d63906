#include "bindings/python_host.h"

#include <nanobind/stl/string.h>

namespace hotpass {

PythonHost::PythonHost(const nb::object& host)
    : python_(new Objects{host, host.attr("tensor_type"), host.attr("to_capsule"),
                          host.attr("from_capsule")}) {}

PythonHost::~PythonHost() {
  nb::gil_scoped_acquire gil;
  python_.reset();
}

torch::Item PythonHost::to_item(nb::handle value) const {
  if (value.is_none()) return {};
  if (PyType_IsSubtype(Py_TYPE(value.ptr()),
                       reinterpret_cast<PyTypeObject*>(python_->tensor_type.ptr())) != 0) {
    nb::object capsule = python_->to_capsule(value);
    return torch::Tensor(static_cast<torch::Handle>(nb::borrow<nb::capsule>(capsule).data()));
  }
  if (nb::isinstance<nb::int_>(value)) return nb::cast<int64_t>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  return torch::Object(value.inc_ref().ptr(), [](PyObject* object) {
    nb::gil_scoped_acquire gil;
    nb::handle(object).dec_ref();
  });
}

nb::object PythonHost::to_python(torch::Item item) const {
  if (auto* tensor = std::get_if<torch::Tensor>(&item)) {
    // Torch takes the tensor out of the handle, and deletes the handle.
    return python_->from_capsule(nb::capsule(tensor->release()));
  }
  if (const auto* whole = std::get_if<int64_t>(&item)) return nb::int_(*whole);
  if (const auto* real = std::get_if<double>(&item)) return nb::float_(*real);
  if (const auto* object = std::get_if<torch::Object>(&item))
    return nb::borrow(static_cast<PyObject*>(object->get()));
  return nb::none();
}

nb::object PythonHost::to_python(const Argument& argument,
                                 const torch::Arguments& arguments) const {
  auto named = [&](const std::string& kind, const std::string& name) {
    return python_->host.attr("named")(kind, name);
  };
  if (const auto* operand = argument.get<Argument::Operand>())
    return to_python(torch::share(arguments.operands[operand->index]));
  if (const auto* e = argument.get<Expr>()) return nb::int_(arguments.evaluate(*e));
  if (const auto* real = argument.get<double>()) return nb::float_(*real);
  if (const auto* truth = argument.get<bool>()) return nb::bool_(*truth);
  if (const auto* text = argument.get<std::string>()) return nb::cast(*text);
  if (const auto* dtype = argument.get<DType>()) return named("dtype", to_string(*dtype));
  if (const auto* device = argument.get<Device>()) return named("device", to_string(*device));
  if (const auto* keyword = argument.get<Argument::Keyword>())
    return named(keyword->kind, keyword->name);
  if (const auto* object = argument.get<Argument::Object>())
    return python_->host.attr("objects")[object->index];
  if (argument.is_none()) return nb::none();
  nb::list items;
  for (const Argument& item : argument.as<Argument::List>())
    items.append(to_python(item, arguments));
  return items;
}

void PythonHost::flatten(nb::handle value, std::vector<torch::Item>& items) const {
  if (nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value)) {
    for (nb::handle element : value) flatten(element, items);
  } else {
    items.push_back(to_item(value));
  }
}

std::vector<void*> PythonHost::load(const std::vector<Source>& sources) {
  nb::gil_scoped_acquire gil;
  nb::list requests;
  for (const Source& source : sources) {
    requests.append(
        nb::make_tuple(source.name, source.text, source.device.cuda, source.needs_hopper));
  }
  std::vector<void*> loaded;
  for (nb::handle address : python_->host.attr("load")(requests))
    loaded.push_back(PyLong_AsVoidPtr(address.ptr()));
  return loaded;
}

std::string PythonHost::schema(const std::string& name) {
  nb::gil_scoped_acquire gil;
  return nb::cast<std::string>(python_->host.attr("schema")(name));
}

std::vector<torch::Item> PythonHost::call(const std::string& name,
                                          const torch::Arguments& arguments) {
  nb::gil_scoped_acquire gil;
  nb::list values;
  for (const Argument& argument : arguments.list) values.append(to_python(argument, arguments));
  std::vector<torch::Item> results;
  flatten(python_->host.attr("call")(name, values), results);
  return results;
}

torch::Item PythonHost::object(int index) {
  nb::gil_scoped_acquire gil;
  return to_item(python_->host.attr("objects")[index]);
}

} // namespace hotpass
