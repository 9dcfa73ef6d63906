#pragma once

#include "kernel/tiling.h"

namespace hotpass {

/// All that a back end needs to write one kernel. Its loads and stores name `parameters`.
struct KernelSpec {
  struct Parameter {
    DType dtype;
    bool is_written = false;
    bool is_on_host = false; ///< One number in the CPU's memory, passed to a GPU by value.
    bool is_shared = false;  ///< A tile in a block's shared memory, which is no real parameter.
  };
  std::string name;
  Kernel kernel;
  Tiling tiling;
  std::vector<Parameter> parameters;
  /// If not 0, a launch takes a table with room for this many sets of parameters, 8 bytes to each
  /// parameter, and runs one grid for each set that it is given.
  size_t batch = 0;
};

/// A kernel as text, and how to call it: with its parameters, then `sizes`.
struct KernelSource {
  std::string text;
  Shape sizes;
  std::vector<int> aligned;      ///< The parameters that must start on a 16-byte boundary.
  std::vector<Failure> failures; ///< A CPU kernel returns k + 1 for failure k.
};

/// Lines of code, indented by their depth.
class CodeWriter {
public:
  template <class... Parts> void line(const Parts&... parts) {
    text.append(2 * depth_, ' ');
    text += str(parts..., '\n');
  }
  template <class... Parts> void open(const Parts&... parts) {
    line(parts..., sizeof...(parts) > 0 ? " {" : "{");
    ++depth_;
  }
  void close(std::string_view after = "") {
    --depth_;
    line('}', after);
  }

  std::string text;

private:
  size_t depth_ = 0;
};

} // namespace hotpass
