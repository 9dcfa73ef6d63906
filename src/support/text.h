#pragma once

#include <charconv>
#include <string>
#include <string_view>
#include <type_traits>

namespace hotpass {

/// Appends `value` as text. Types of our own take part by defining `to_string` beside them.
template <class T> void append(std::string& out, const T& value) {
  if constexpr (std::is_convertible_v<const T&, std::string_view> || std::is_same_v<T, char>) {
    out += value;
  } else if constexpr (std::is_same_v<T, bool>) {
    out += value ? "true" : "false";
  } else if constexpr (std::is_arithmetic_v<T>) {
    char digits[32];
    out += std::string_view(digits, std::to_chars(digits, digits + sizeof digits, value).ptr);
  } else {
    out += to_string(value);
  }
}

/// The arguments, one after the other, as text.
template <class... Parts> std::string str(const Parts&... parts) {
  std::string out;
  (append(out, parts), ...);
  return out;
}

template <class Range, class Show>
std::string join(const Range& items, std::string_view separator, const Show& show) {
  std::string out;
  std::string_view gap;
  for (const auto& item : items) {
    out += gap;
    append(out, show(item));
    gap = separator;
  }
  return out;
}

template <class Range> std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) -> const auto& { return item; });
}

} // namespace hotpass
