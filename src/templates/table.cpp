#include "templates/template.h"

namespace hotpass {

extern const KernelTemplate kAttention, kGemm, kRecurrence, kSelectiveScan;

namespace {

constexpr const KernelTemplate* kTemplates[] = {
    &kAttention,
    &kGemm,
    &kRecurrence,
    &kSelectiveScan,
};

} // namespace

std::span<const KernelTemplate* const> kernel_templates() { return kTemplates; }

const KernelTemplate* template_for(const Node& node, const Options& options) {
  if (!is_external(node.op)) return nullptr;
  for (const KernelTemplate* candidate : kTemplates) {
    if (candidate->claims(node, options)) return candidate;
  }
  return nullptr;
}

} // namespace hotpass
