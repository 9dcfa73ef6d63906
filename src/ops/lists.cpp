// The `_foreach_` operators, of which optimizers are made. Each tensor gets the ordinary rule, so
// that a whole update fuses.

#include "ops/table.h"

namespace hotpass {
namespace {

/// Rewrites the arguments for one tensor as the ordinary operator takes them.
using Adapter = void (*)(std::vector<Argument>&);

Results each(const Call& c, const std::string& name, Adapter adapt) {
  Results results;
  for (size_t k = 0; k < c.node.results.size(); ++k) {
    Node single{.name = name, .marks = c.node.marks, .results = {c.node.results[k]}};
    for (size_t position = 0; position < c.node.arguments.size(); ++position) {
      const Argument& argument = c[position];
      const auto* list = argument.get<Argument::List>();
      if (list != nullptr && list->size() != c.node.results.size()) refuse("its lists differ");
      const Argument& item = list != nullptr ? (*list)[k] : argument;
      Value* value = c.node.value(item);
      // A tensor beside the lists is either one number for all or, in addcmul, one for each.
      if (list == nullptr && value != nullptr && value->type.rank() > 0)
        refuse("its factors are a tensor");
      single.arguments.push_back(value != nullptr ? single.refer(value) : item);
    }
    if (adapt != nullptr) adapt(single.arguments);
    results.push_back(decompose(*operators().find(name), Call(c.decomposer, single))[0]);
  }
  return results;
}

} // namespace

void add_lists(OperatorTable& t) {
  auto add = [&](std::string_view name, std::string_view ordinary, Adapter adapt = nullptr) {
    t.add(str("_foreach_", name), [full = str("aten.", ordinary, ".default"),
                                   adapt](const Call& c) { return each(c, full, adapt); });
  };
  for (const char* name :
       {"abs",        "acos",  "addcdiv", "addcmul", "asin",    "atan",   "ceil", "clamp_max",
        "clamp_min",  "clone", "copy",    "cos",     "cosh",    "div",    "erf",  "erfc",
        "exp",        "expm1", "floor",   "frac",    "lerp",    "lgamma", "log",  "log10",
        "log1p",      "log2",  "max",     "maximum", "minimum", "mul",    "neg",  "pow",
        "reciprocal", "round", "rsqrt",   "sigmoid", "sign",    "sin",    "sinh", "sqrt",
        "tan",        "tanh",  "trunc",   "zero"}) {
    add(name, name);
  }
  for (const char* name : {"add", "sub"}) {
    add(name, name, [](std::vector<Argument>& arguments) { arguments.resize(3, 1); }); // alpha
  }
  add("norm", "linalg_vector_norm", [](std::vector<Argument>& arguments) { arguments.resize(2); });
}

} // namespace hotpass
