#pragma once

#include "runtime/host.h"

namespace hotpass::runtime {

/// An operator that torch's dispatcher can run with no Python.
class Dispatched {
public:
  /// Nothing if the stable interface cannot carry these arguments or the schema's results.
  static std::optional<Dispatched> plan(std::string_view schema,
                                        const std::vector<Argument>& arguments);

  /// Nothing if an operand is not a tensor or the operator failed. Either way the caller goes
  /// through Python, which gives the right exception.
  std::optional<std::vector<Item>> call(const Arguments& arguments) const;

private:
  struct Parameter {
    std::string element; ///< Such as "Tensor" or "int".
    bool is_list = false;
    bool is_optional = false;
  };
  static bool can_carry(const Parameter& parameter, const Argument& argument);
  static Word encode(Parameter parameter, const Argument& argument, const Arguments& arguments);

  std::string name_, overload_;
  std::vector<Parameter> parameters_;
  size_t results_ = 0;
};

} // namespace hotpass::runtime
