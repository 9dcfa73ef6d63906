#include "runtime/libtorch/dispatcher.h"

#include <bit>
#include <utility>

namespace hotpass::runtime {
namespace {

/// The release whose encoding of the stack we follow: 2.11.
constexpr uint64_t kVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

/// The types in a schema's list of arguments or of results, without alias annotations.
std::vector<std::string> types_in(std::string_view list) {
  std::vector<std::string> types(1);
  int depth = 0;
  bool in_type = true;
  for (char c : list) {
    if (c == ',' && depth == 0) {
      types.emplace_back();
      in_type = true;
      continue;
    }
    depth += c == '(' || c == '[' ? 1 : 0;
    if (c == ' ' && depth == 0) in_type = types.back().empty();
    if (in_type && c != ' ' && (depth == 0 || c == '[')) types.back() += c;
    depth -= c == ')' || c == ']' ? 1 : 0;
  }
  std::erase_if(types, [](const std::string& type) { return type.empty() || type == "*"; });
  return types;
}

Word word_of(const void* pointer) { return reinterpret_cast<Word>(pointer); }

} // namespace

Item share(const Item& item) {
  return std::visit(
      []<class T>(const T& value) -> Item {
        if constexpr (std::is_same_v<T, Tensor>) {
          return share(value);
        } else {
          return value;
        }
      },
      item);
}

bool Dispatched::can_carry(const Parameter& parameter, const Argument& argument) {
  if (argument.is_none()) return parameter.is_optional && parameter.element != "Scalar";
  if (parameter.is_list) {
    const auto* list = argument.get<Argument::List>();
    return list != nullptr && std::all_of(list->begin(), list->end(), [&](const Argument& item) {
             return can_carry({parameter.element}, item);
           });
  }
  const std::string& type = parameter.element;
  if (argument.get<Argument::Operand>() != nullptr) return type == "Tensor";
  if (argument.get<Expr>() != nullptr) return type == "int" || type == "SymInt";
  if (argument.get<double>() != nullptr) return type == "float";
  if (argument.get<bool>() != nullptr) return type == "bool";
  if (argument.get<std::string>() != nullptr) return type == "str";
  if (argument.get<DType>() != nullptr) return type == "ScalarType";
  return argument.get<Device>() != nullptr && type == "Device";
}

std::optional<Dispatched> Dispatched::plan(std::string_view schema,
                                           const std::vector<Argument>& arguments) {
  size_t open = schema.find('(');
  size_t arrow = schema.rfind(") -> ");
  if (open == std::string_view::npos || arrow == std::string_view::npos) return std::nullopt;
  Dispatched op;
  std::string_view name = schema.substr(0, open);
  size_t dot = std::min(name.find('.'), name.size());
  op.name_ = name.substr(0, dot);
  op.overload_ = name.substr(std::min(dot + 1, name.size()));

  std::string_view results = schema.substr(arrow + 5);
  if (results.starts_with('(')) results = results.substr(1, results.size() - 2);
  for (const std::string& type : types_in(results)) {
    if (type != "Tensor") return std::nullopt;
    ++op.results_;
  }
  std::vector<std::string> types = types_in(schema.substr(open + 1, arrow - open - 1));
  if (types.size() != arguments.size()) return std::nullopt;
  for (size_t k = 0; k < types.size(); ++k) {
    const std::string& type = types[k];
    Parameter parameter{type.substr(0, type.find_first_of("?[")),
                        type.find('[') != std::string::npos, type.ends_with('?')};
    if (type.find("?[") != std::string::npos || !can_carry(parameter, arguments[k]))
      return std::nullopt;
    op.parameters_.push_back(std::move(parameter));
  }
  return op;
}

/// The dispatcher takes over whatever the word points to.
Word Dispatched::encode(Parameter parameter, const Argument& argument, const Arguments& arguments) {
  if (argument.is_none()) return 0;
  if (std::exchange(parameter.is_optional, false))
    return word_of(new Word(encode(parameter, argument, arguments)));
  Handle handle = nullptr;
  if (const auto* list = argument.get<Argument::List>()) {
    check(abi().new_list_reserve_size(list->size(), &handle), "make a list");
    for (const Argument& item : *list)
      check(abi().list_push_back(handle, encode({}, item, arguments)), "make a list");
    return word_of(handle);
  }
  if (const auto* text = argument.get<std::string>()) {
    check(abi().new_string_handle(text->data(), text->size(), &handle), "make a string");
    return word_of(handle);
  }
  if (const auto* operand = argument.get<Argument::Operand>()) {
    return word_of(share(std::get<Tensor>(arguments.operands[operand->index])).release());
  }
  if (const auto* e = argument.get<Expr>()) return arguments.evaluate(*e);
  if (const auto* real = argument.get<double>()) return std::bit_cast<Word>(*real);
  if (const auto* dtype = argument.get<DType>()) return abi().code(*dtype);
  if (const auto* device = argument.get<Device>()) {
    return static_cast<Word>(abi().code(*device)) << 32 | static_cast<uint32_t>(device->cuda);
  }
  return argument.as<bool>() ? 1 : 0;
}

std::optional<std::vector<Item>> Dispatched::call(const Arguments& arguments) const {
  for (const Item& operand : arguments.operands) {
    if (!std::holds_alternative<Tensor>(operand)) return std::nullopt;
  }
  std::vector<Word> stack(std::max(parameters_.size(), results_) + 1);
  for (size_t k = 0; k < parameters_.size(); ++k)
    stack[k] = encode(parameters_[k], arguments.list[k], arguments);
  if (abi().call_dispatcher(name_.c_str(), overload_.c_str(), stack.data(), kVersion) != 0)
    return std::nullopt;
  std::vector<Item> results(results_);
  for (size_t k = 0; k < results_; ++k) {
    Tensor tensor(std::bit_cast<Handle>(stack[k]));
    bool is_defined = false;
    abi().is_defined(tensor.get(), &is_defined);
    if (is_defined) results[k] = std::move(tensor);
  }
  return results;
}

} // namespace hotpass::runtime
