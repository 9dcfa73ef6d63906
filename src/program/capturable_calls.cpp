#include "program/capturable_calls.h"

#include "program/memory.h"
#include "support/integers.h"

namespace hotpass {
namespace {

/// The beginnings of the names of operators that never wait for the GPU, copy nothing from the
/// host, and keep no memory of their own. Each also stands for its backward.
constexpr std::string_view kQueuedOperators[] = {
    // Sorting and searching.
    "sort.", "topk.", "kthvalue.", "median.dim", "nanmedian.dim", "searchsorted.", "bucketize.",
    // Scans.
    "cumsum.", "cumprod.", "cummax.", "cummin.", "logcumsumexp.", "_logcumsumexp.",
    // Windows.
    "convolution", "im2col.", "col2im.", "unfold_backward.", "avg_pool", "_adaptive_avg_pool",
    "adaptive_max_pool", "max_pool2d_with_indices", "max_pool3d_with_indices", "reflection_pad",
    "replication_pad",
    // Resampling.
    "upsample_", "_upsample_", "grid_sampler_",
    // Norms, distances and recurrent cells.
    "native_batch_norm", "_native_batch_norm_legit", "native_group_norm", "native_layer_norm",
    "_weight_norm_interface", "renorm.", "_pdist_", "_cdist_backward.", "_thnn_fused_",
    // Elementwise functions.
    "special_", "lgamma.", "digamma.", "polygamma.", "erfinv.", "igamma", "i0.", "nextafter."};

bool only_queues(std::string_view name) {
  constexpr std::string_view kLibrary = "aten.";
  return name.starts_with(kLibrary) &&
         std::ranges::any_of(kQueuedOperators, [&](std::string_view beginning) {
           return name.substr(kLibrary.size()).starts_with(beginning);
         });
}

} // namespace

bool is_capturable_call(const Node& node) {
  if (node.op != Op::call || !node.is_pure() || node.marks.aliases || node.operands.empty() ||
      !only_queues(node.name)) {
    return false;
  }
  const Device device = node.operands[0]->type.device;
  int64_t bytes = 0;
  auto admits = [&](const Type& type) {
    if (type.kind != Type::tensor || type.device != device) return false;
    bytes = saturating_add(bytes, span_bytes(type).hint());
    return true;
  };
  auto admits_operand = [&](const Value* operand) { return admits(operand->type); };
  auto admits_result = [&](const Value& v) { return v.type.kind == Type::none || admits(v.type); };
  return device.is_cuda() && std::ranges::all_of(node.operands, admits_operand) &&
         std::ranges::all_of(node.results, admits_result) && bytes <= kMostCapturedCallBytes;
}

} // namespace hotpass
