#include "cuda/driver/shared_library.h"

#include <dlfcn.h>

#include "support/error.h"

namespace hotpass::cuda {

Library::Library(std::initializer_list<std::string> names) {
  std::string causes;
  for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    causes.clear();
    for (const std::string& name : names) {
      handle_ = dlopen(name.c_str(), mode);
      if (handle_) {
        name_ = name;
        return;
      }
      if (const char* cause = dlerror()) causes += str(causes.empty() ? "" : "; ", cause);
    }
  }
  fail("cannot load ", join(names, " or "), ": ", causes);
}

Library::Symbol Library::require(const char* name) const {
  const Symbol symbol = find(name);
  HOTPASS_CHECK(symbol.address, name_, " has no function ", name);
  return symbol;
}

Library::Symbol Library::find(const char* name) const { return {dlsym(handle_, name)}; }

} // namespace hotpass::cuda
