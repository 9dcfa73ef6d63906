#include "cuda/driver/nvrtc.h"

#include <dlfcn.h>

#include "cuda/driver/shared_library.h"
#include "support/error.h"

namespace hotpass::cuda {

struct Nvrtc::Api {
  explicit Api(const std::string& path) : library{path} {}

  /// The two calls that hand over one of a program's texts.
  struct Output {
    int (*size)(void*, size_t*);
    int (*copy)(void*, char*);
  };

  void check(int result) const { HOTPASS_CHECK(result == 0, "NVRTC failed: ", error_text(result)); }

  std::string read(void* program, const Output& output) const {
    size_t size = 0;
    check(output.size(program, &size));
    std::string bytes(size, '\0');
    check(output.copy(program, bytes.data()));
    return bytes;
  }

  std::string read_text(void* program, const Output& output) const {
    std::string text = read(program, output);
    if (text.ends_with('\0')) text.pop_back();
    return text;
  }

  Library library;
  const char* (*error_text)(int) = library.require("nvrtcGetErrorString");
  int (*version)(int*, int*) = library.require("nvrtcVersion");
  int (*count_architectures)(int*) = library.require("nvrtcGetNumSupportedArchs");
  int (*list_architectures)(int*) = library.require("nvrtcGetSupportedArchs");
  int (*create)(void**, const char*, const char*, int, const char* const*,
                const char* const*) = library.require("nvrtcCreateProgram");
  int (*destroy)(void**) = library.require("nvrtcDestroyProgram");
  int (*compile)(void*, int, const char* const*) = library.require("nvrtcCompileProgram");
  Output log{library.require("nvrtcGetProgramLogSize"), library.require("nvrtcGetProgramLog")};
  Output ptx{library.require("nvrtcGetPTXSize"), library.require("nvrtcGetPTX")};
  Output cubin{library.require("nvrtcGetCUBINSize"), library.require("nvrtcGetCUBIN")};
};

Nvrtc::Nvrtc(const std::string& library_path) : api_(std::make_shared<Api>(library_path)) {
  // NVRTC opens its built-ins by name alone, and some wheels give it no search path for them.
  // Where they are not beside it, its own search still applies.
  const size_t slash = library_path.rfind('/');
  if (slash == std::string::npos) return;
  const std::string builtins =
      str(library_path.substr(0, slash), "/libnvrtc-builtins.so.", version());
  dlopen(builtins.c_str(), RTLD_LAZY);
}

std::string Nvrtc::version() const {
  int major = 0;
  int minor = 0;
  api_->check(api_->version(&major, &minor));
  return str(major, '.', minor);
}

std::vector<int> Nvrtc::architectures() const {
  int count = 0;
  api_->check(api_->count_architectures(&count));
  std::vector<int> result(count);
  api_->check(api_->list_architectures(result.data()));
  return result;
}

std::string Nvrtc::compile(const std::string& source, const std::string& architecture,
                           const std::vector<std::string>& options) const {
  void* program = nullptr;
  api_->check(api_->create(&program, source.c_str(), "hotpass.cu", 0, nullptr, nullptr));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, api_->destroy);

  const std::string target = "--gpu-architecture=" + architecture;
  std::vector<const char*> words{target.c_str(), "--std=c++17"};
  for (const std::string& option : options) words.push_back(option.c_str());
  const int result = api_->compile(program, static_cast<int>(words.size()), words.data());
  HOTPASS_CHECK(result == 0, "NVRTC ", version(), " could not compile for ", architecture, " (",
                api_->error_text(result), "):\n", api_->read_text(program, api_->log));
  return architecture.starts_with("compute_") ? api_->read_text(program, api_->ptx)
                                              : api_->read(program, api_->cubin);
}

} // namespace hotpass::cuda
