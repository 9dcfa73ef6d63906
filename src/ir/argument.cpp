#include "ir/argument.h"

#include <bit>

#include "support/hash.h"

namespace hotpass {
namespace {

// Each kind of argument as something that can be compared and hashed.
int key(std::monostate) { return 0; }
int key(Argument::Operand operand) { return operand.index; }
int key(Argument::Object object) { return object.index; }
const Graph* key(const Argument::Region& region) { return region.graph.get(); }
int key(Device device) { return device.cuda; }
uint64_t key(double number) { return std::bit_cast<uint64_t>(number); }
std::string key(const Argument::Keyword& keyword) { return str(keyword.kind, ':', keyword.name); }
template <class T> const T& key(const T& item) { return item; }

} // namespace

Shape Argument::shape() const {
  Shape result;
  for (const Argument& item : as<List>()) result.push_back(item.as<Expr>());
  return result;
}

int64_t Argument::integer() const {
  auto number = as<Expr>().constant();
  HOTPASS_CHECK(number, "expected a constant but got ", as<Expr>());
  return *number;
}

bool operator==(const Argument& a, const Argument& b) {
  return a.value.index() == b.value.index() &&
         std::visit([&]<class T>(const T& item) { return key(item) == key(*b.get<T>()); }, a.value);
}

uint64_t hash(const Argument& argument) {
  return std::visit(
      [&]<class T>(const T& item) {
        uint64_t result = argument.value.index();
        if constexpr (std::is_same_v<T, Argument::List>) {
          for (const Argument& element : item) result = mix(result, hash(element));
          return result;
        } else {
          return mix(result, std::hash<std::decay_t<decltype(key(item))>>()(key(item)));
        }
      },
      argument.value);
}

} // namespace hotpass
