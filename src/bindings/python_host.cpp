#include "bindings/python_host.h"

#include <nanobind/stl/string.h>

namespace hotpass {
namespace {

runtime::Item plain_item(nb::handle value) {
  if (value.is_none()) return {};
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::int_>(value)) return nb::cast<int64_t>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  return runtime::Object(value.inc_ref().ptr(), [](PyObject* object) {
    nb::gil_scoped_acquire gil;
    nb::handle(object).dec_ref();
  });
}

nb::object plain_value(const runtime::Item& item) {
  if (const auto* whole = std::get_if<int64_t>(&item)) return nb::int_(*whole);
  if (const auto* real = std::get_if<double>(&item)) return nb::float_(*real);
  if (const auto* truth = std::get_if<bool>(&item)) return nb::bool_(*truth);
  const auto* object = std::get_if<runtime::Object>(&item);
  return object != nullptr ? nb::borrow(static_cast<PyObject*>(object->get())) : nb::none();
}

void flatten(nb::handle value, nb::list& leaves) {
  if (!nb::isinstance<nb::tuple>(value) && !nb::isinstance<nb::list>(value))
    return leaves.append(value);
  for (nb::handle element : value) flatten(element, leaves);
}

nb::list sources_of(std::span<const Routine* const> routines) {
  nb::list sources;
  for (const Routine* routine : routines) {
    sources.append(
        nb::make_tuple(routine->name, routine->text, routine->device.cuda, routine->is_template));
  }
  return sources;
}

} // namespace

PythonHost::PythonHost(const nb::object& host)
    : python_(new Objects{host, host.attr("tensor_type"), host.attr("to_capsules"),
                          host.attr("from_capsules")}) {}

PythonHost::~PythonHost() {
  nb::gil_scoped_acquire gil;
  python_.reset();
}

bool PythonHost::is_tensor(nb::handle value) const {
  auto* tensor = reinterpret_cast<PyTypeObject*>(python_->tensor_type.ptr());
  return PyType_IsSubtype(Py_TYPE(value.ptr()), tensor) != 0;
}

std::vector<runtime::Item> PythonHost::to_items(const nb::list& values) const {
  nb::list tensors;
  for (nb::handle value : values) {
    if (is_tensor(value)) tensors.append(value);
  }
  nb::object capsules = python_->to_capsules(tensors);
  std::vector<runtime::Item> items;
  items.reserve(values.size());
  size_t next = 0;
  for (nb::handle value : values) {
    if (is_tensor(value)) {
      items.emplace_back(runtime::Tensor(
          static_cast<runtime::Handle>(nb::borrow<nb::capsule>(capsules[next++]).data())));
    } else {
      items.push_back(plain_item(value));
    }
  }
  return items;
}

nb::list PythonHost::to_python(std::vector<runtime::Item> items) const {
  nb::list capsules;
  for (runtime::Item& item : items) {
    if (auto* tensor = std::get_if<runtime::Tensor>(&item))
      capsules.append(nb::capsule(tensor->release()));
  }
  // This deletes the handles. Its sibling for a single tensor, despite its name, does not.
  nb::object tensors = python_->from_capsules(capsules);
  nb::list values;
  size_t next = 0;
  for (const runtime::Item& item : items) {
    values.append(std::holds_alternative<runtime::Tensor>(item) ? nb::object(tensors[next++])
                                                                : plain_value(item));
  }
  return values;
}

nb::object PythonHost::to_python(const Argument& argument, const runtime::Arguments& arguments,
                                 const nb::list& operands) const {
  auto named = [&](const std::string& kind, const std::string& name) {
    return python_->host.attr("named")(kind, name);
  };
  if (const auto* operand = argument.get<Argument::Operand>()) return operands[operand->index];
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
    items.append(to_python(item, arguments, operands));
  return items;
}

std::vector<void*> PythonHost::load(std::span<const Routine* const> routines) {
  nb::gil_scoped_acquire gil;
  std::vector<void*> loaded;
  for (nb::handle address : python_->host.attr("load")(sources_of(routines)))
    loaded.push_back(PyLong_AsVoidPtr(address.ptr()));
  return loaded;
}

void PythonHost::compile_in_background(std::span<const Routine* const> routines) {
  nb::gil_scoped_acquire gil;
  python_->host.attr("compile_in_background")(sources_of(routines));
}

std::string PythonHost::schema(const std::string& name) {
  nb::gil_scoped_acquire gil;
  return nb::cast<std::string>(python_->host.attr("schema")(name));
}

std::vector<runtime::Item> PythonHost::call(const std::string& name,
                                            const runtime::Arguments& arguments) {
  nb::gil_scoped_acquire gil;
  std::vector<runtime::Item> shared;
  shared.reserve(arguments.operands.size());
  for (const runtime::Item& operand : arguments.operands) shared.push_back(runtime::share(operand));
  nb::object values = to_python(arguments.list, arguments, to_python(std::move(shared)));
  nb::list results;
  flatten(python_->host.attr("call")(name, values), results);
  return to_items(results);
}

runtime::Item PythonHost::object(int index) {
  nb::gil_scoped_acquire gil;
  nb::list one;
  one.append(python_->host.attr("objects")[index]);
  return std::move(to_items(one)[0]);
}

} // namespace hotpass
