#include "cuda/codegen/scans.h"

#include "cuda/codegen/expressions.h"
#include "kernel/scan.h"

namespace hotpass::cuda {

void declare_tuple(CodeWriter& out, const LoweredKernel& kernel, Id scan) {
  const std::vector<Id> members = tuple_of(kernel.code, scan);
  const auto count = static_cast<int>(members.size());
  const std::string type = str("Tuple", scan);
  out.open("struct ", type);
  for (int k = 0; k < count; ++k)
    out.line(register_type(kernel.code[members[k]].dtype), " m", k, ';');
  out.open("static INLINE ", type, " of(", type, " earlier, ", type, " later)");
  out.line(type, " both;");
  const std::vector<Instruction>& code = kernel.code[scan].combiner->code;
  auto name = [&](Id id) -> std::string {
    if (id == kNone) return "";
    const Instruction& i = code[id];
    if (i.code == Code::constant) return literal(i.number, i.dtype);
    if (i.code != Code::input) return str('c', id);
    return str(i.buffer < count ? "earlier.m" : "later.m", i.buffer % count);
  };
  for (Id id = 0; id < std::ssize(code); ++id) {
    const Instruction& i = code[id];
    const auto [a, b, c] = i.operands;
    if (i.code == Code::store) out.line("both.m", i.buffer, " = ", name(b), ';');
    if (i.code != Code::math) continue;
    const DType input = code[i.math == Math::where ? b : a].dtype;
    out.line("const ", register_type(i.dtype), ' ', name(id), " = ",
             expression({i}, input, {name(a), name(b), name(c)}), ';');
  }
  out.line("return both;");
  out.close();
  out.close(";");
}

} // namespace hotpass::cuda
