// Offers cuBLASLt's own epilogues as a second way of a GEMM, on GPUs that have no GEMM of ours.
//
// A weight-gradient GEMM reads the gradient whose column sums are the bias gradient. Where no other
// kernel has that sum, cuBLASLt can take it on the way:
//
//     #2 = matmul(#0.T, #1)                     either those two,
//     kernel: #3 <- reduce_column(load #0)  ->  or #2, #3 = matmul(#0.T, #1)
//
// It can likewise write GELU's tanh form beside the result. Its ReLU is not used, since it does not
// promise to pass NaN on.

#include "fusion/dependencies.h"

namespace hotpass {
namespace {

constexpr size_t kLibraryEpilogueReach = 8;
/// A kernel that reads less gains more by sharing its launch with those of other layers.
constexpr int64_t kLeastSparedBytes = 8 << 20;

bool is_plain_library_gemm(const Statement& statement, const Options& options) {
  return statement.is(Op::matmul) && statement.claimed_by == nullptr && statement.ways.empty() &&
         statement.node->type().rank() == 2 && statement.node->type().device.is_cuda() &&
         is_half(statement.operands[0].type.dtype) &&
         proves_nonneg(statement.operands[0].type.sizes[1] - 1) &&
         !options.target(statement.node->type().device).has_wgmma();
}

/// Whether all that `kernel` does is to store the sums of that factor over the GEMM's terms.
bool only_sums(const Kernel& kernel, const Statement& gemm, int factor) {
  const Place& place = gemm.operands[factor];
  const int terms = 1 - factor;
  if (gemm.operands.size() != 2 || kernel.rows != place.type.sizes[terms] ||
      kernel.columns != place.type.sizes[factor] || place.type.bytes_hint() < kLeastSparedBytes ||
      buffers_of(kernel).size() != 2) {
    return false;
  }
  Shape at{kernel.column(), kernel.column()};
  at[terms] = kernel.row();
  return std::ranges::all_of(kernel.code, [&](const Instruction& i) {
    switch (i.code) {
    case Code::index: return true;
    case Code::math: return i.math == Math::convert && is_float(i.dtype) && size_of(i.dtype) >= 2;
    case Code::reduce_column: return i.math == Math::add;
    case Code::load:
      return i.buffer == place.buffer && i.operands[1] == kNone &&
             position_of(kernel, i) == position_in(place, at);
    case Code::store:
      return i.level == Level::column && i.dtype == gemm.node->type().dtype &&
             position_of(kernel, i) == kernel.column();
    default: return false;
    }
  });
}

/// Whether all that `statement` does is to store GELU's tanh form of each element of the result.
bool only_applies_gelu(const Statement& statement, const Statement& gemm) {
  const Kernel& kernel = statement.kernel;
  const Type& type = gemm.node->type();
  const Value* bias = gemm.node->value(2);
  auto is_gelu = [](const Origin* origin) {
    return origin->op == "aten.gelu.default" || origin->op == "aten._to_copy.default";
  };
  if (!is_half(type.dtype) || !same_layout(type, dense(type)) ||
      !proves_multiple(type.sizes[1], 8) || type.bytes_hint() < kLeastSparedBytes ||
      kernel.rows != 1 || kernel.columns != type.numel() ||
      (bias != nullptr && (bias->type.rank() != 1 || bias->type.dtype != type.dtype)) ||
      buffers_of(kernel).size() != 2 || !std::ranges::all_of(statement.origins, is_gelu)) {
    return false;
  }
  // Each GELU has one exponential, and only the tanh form has a reciprocal.
  auto count = [&](Math math) {
    return std::ranges::count_if(
        kernel.code, [&](const Instruction& i) { return i.code == Code::math && i.math == math; });
  };
  return count(Math::flushed_exp2) == 1 && count(Math::recip) == 1 &&
         std::ranges::all_of(kernel.code, [&](const Instruction& i) {
           if (i.code == Code::math) return i.dtype == type.dtype || i.dtype == DType::f32;
           return !i.is_access() ||
                  (i.dtype == type.dtype && position_of(kernel, i) == kernel.column() &&
                   (i.code == Code::store ||
                    (i.buffer == gemm.results[0] && i.operands[1] == kNone)));
         });
}

/// Whether the statement at one end of `run` can move next to that at the other.
bool can_cross(std::span<Statement> run, int moving) {
  const DependencyGraph dependencies(run);
  StatementSet others(dependencies);
  for (int k = 1; k + 1 < std::ssize(run); ++k) others.add(std::array{k});
  return !others.is_tied_to(std::array{moving}) &&
         std::ranges::none_of(run, &Statement::is_barrier);
}

/// Gives the GEMM at `at` the way that includes the statement at `other`, if cuBLASLt can do that.
bool offer_epilogue(Plan& plan, size_t at, size_t other) {
  Statement& gemm = plan.statements[at];
  Statement& kernel = plan.statements[other];
  if (kernel.node != nullptr) return false;
  const LibraryEpilogue epilogue = only_sums(kernel.kernel, gemm, 0)   ? LibraryEpilogue::sums_of_a
                                   : only_sums(kernel.kernel, gemm, 1) ? LibraryEpilogue::sums_of_b
                                   : only_applies_gelu(kernel, gemm)   ? LibraryEpilogue::gelu
                                                                       : LibraryEpilogue::none;
  if (epilogue == LibraryEpilogue::none) return false;
  const int written = buffers_of(kernel.kernel)[1];
  const auto [first, last] = std::minmax(at, other);
  if (plan.buffers[written].source != Buffer::allocated || plan.buffers[written].is_shared ||
      !can_cross({&plan.statements[first], last - first + 1}, static_cast<int>(other - first))) {
    return false;
  }
  Statement fused = gemm;
  fused.library_epilogue = epilogue;
  fused.results.push_back(written);
  Statement choice{.node = gemm.node, .origins = kernel.origins};
  choice.ways = {{std::move(gemm), std::move(kernel)}, {std::move(fused)}};
  plan.statements[at] = std::move(choice);
  plan.statements.erase(plan.statements.begin() + static_cast<ptrdiff_t>(other));
  return true;
}

} // namespace

void attach_library_epilogues(Plan& plan, const Options& options) {
  for (size_t at = 0; at < plan.statements.size() && !options.deterministic; ++at) {
    if (!is_plain_library_gemm(plan.statements[at], options)) continue;
    const size_t end = std::min(plan.statements.size(), at + kLibraryEpilogueReach);
    for (size_t other = at - std::min(at, kLibraryEpilogueReach); other < end; ++other) {
      if (!offer_epilogue(plan, at, other)) continue;
      at -= other < at ? 1 : 0;
      break;
    }
  }
}

} // namespace hotpass
