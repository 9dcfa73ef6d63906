#pragma once

#include <initializer_list>
#include <string>

namespace hotpass::cuda {

/// A shared library opened at run time and never closed.
class Library {
public:
  /// Takes the first of `names` that the process has already loaded, or else the first that loads.
  explicit Library(std::initializer_list<std::string> names);

  /// Converts to a pointer to any function, so that a table of entry points states each type once.
  struct Symbol {
    void* address;
    template <class Function> operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol require(const char* name) const;
  /// Null if this version of the library lacks `name`.
  Symbol find(const char* name) const;

private:
  std::string name_;
  void* handle_ = nullptr;
};

} // namespace hotpass::cuda
