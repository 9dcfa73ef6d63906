#include "cuda/codegen/entry.h"

#include <utility>

namespace hotpass::cuda {

std::string_view prelude() {
  return
#include "cuda/codegen/prelude.cuh.inc"
      ;
}

std::string quoted(std::string_view text) {
  std::string result = "\"";
  for (char c : text) result += c == '"' || c == '\\' || c == '?' || c < ' ' || c > '~' ? '_' : c;
  return result + '"';
}

void declare_tiling(CodeWriter& out, const Tiling& tiling) {
  out.line("constexpr int kAcross = ", tiling.across, ", kDown = ", tiling.down,
           ", kUnroll = ", tiling.unroll, ", kLanes = ", tiling.lanes, ';');
}

void open_kernel(CodeWriter& out, const KernelSpec& spec, size_t sizes, Variant variant) {
  declare_tiling(out, spec.tiling);
  out.line("#define kName ", quoted(spec.name));
  out.text += prelude();
  out.line("\nusing Index = ", index_type(variant), ";\n");
  std::vector<std::string> parameters;
  for (const KernelSpec::Parameter& p : spec.parameters) {
    parameters.push_back(str(p.is_written ? "" : "const ", p.dtype,
                             p.is_on_host ? " p" : "* __restrict__ p", parameters.size()));
  }
  std::vector<std::string> members;
  if (spec.batch > 0) {
    out.line("struct Batch { struct { alignas(8) ", join(parameters, "; alignas(8) "),
             "; } members[", spec.batch, "]; };");
    members = std::exchange(parameters, {"const Batch batch"});
  }
  for (size_t k = 0; k < sizes; ++k) parameters.push_back(str("Index s", k));
  int blocks = variant == Variant::general ? 0 : spec.tiling.blocks_per_processor;
  out.line("extern \"C\" __global__ void __launch_bounds__(kAcross * kDown",
           blocks > 0 ? str(", ", blocks) : "", ')');
  out.open(spec.name, '(', join(parameters), ')');
  for (size_t k = 0; k < members.size(); ++k)
    out.line(members[k], " = batch.members[blockIdx.z].p", k, ';');
}

} // namespace hotpass::cuda
