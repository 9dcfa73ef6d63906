// A weight-gradient GEMM reads the gradient whose column sums are the bias gradient. Where no other
// kernel has that sum, cuBLASLt can take it on the way:
//
//     #2 = matmul(#0.T, #1)                     either those two,
//     kernel: #3 <- reduce_column(load #0)  ->  or #2, #3 = matmul(#0.T, #1)

#include "fusion/dependencies.h"

namespace hotpass {
namespace {

constexpr size_t kBiasGradientReach = 8;
/// A smaller sum gains more by sharing its launch with those of other layers.
constexpr int64_t kLeastSummedBytes = 8 << 20;

/// On Hopper cuBLASLt starts a kernel of its own for the sums, which is slower than ours.
bool is_plain_library_gemm(const Statement& statement, const Options& options) {
  return statement.is(Op::matmul) && statement.claimed_by == nullptr && statement.ways.empty() &&
         statement.operands.size() == 2 && statement.node->type().rank() == 2 &&
         statement.node->type().device.is_cuda() && is_half(statement.operands[0].type.dtype) &&
         proves_nonneg(statement.operands[0].type.sizes[1] - 1) &&
         !options.target(statement.node->type().device).has_wgmma();
}

/// Whether all that `kernel` does is to store the sums of that factor over the GEMM's terms.
bool only_sums(const Kernel& kernel, const Statement& gemm, int factor) {
  const Place& place = gemm.operands[factor];
  const int terms = 1 - factor;
  if (kernel.rows != place.type.sizes[terms] || kernel.columns != place.type.sizes[factor] ||
      place.type.bytes_hint() < kLeastSummedBytes || buffers_of(kernel).size() != 2) {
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

/// Whether the statement at one end of `run` can move to the other.
bool can_cross(std::span<Statement> run, int moving) {
  const DependencyGraph dependencies(run);
  StatementSet others(dependencies);
  for (int k = 0; k < std::ssize(run); ++k) {
    if (k != moving) others.add(std::array{k});
  }
  return !others.is_tied_to(std::array{moving}) &&
         std::ranges::none_of(run, &Statement::is_barrier);
}

/// Gives the GEMM at `at` the way that includes the statement at `other`, if that is its bias
/// gradient.
bool offer_sums(Plan& plan, size_t at, size_t other) {
  Statement& gemm = plan.statements[at];
  Statement& kernel = plan.statements[other];
  if (kernel.node != nullptr) return false;
  const int factor = only_sums(kernel.kernel, gemm, 0) ? 0 : 1;
  if (!only_sums(kernel.kernel, gemm, factor)) return false;
  const int sums = buffers_of(kernel.kernel)[1];
  const auto [first, last] = std::minmax(at, other);
  if (plan.buffers[sums].source != Buffer::allocated || plan.buffers[sums].is_shared ||
      !can_cross({&plan.statements[first], last - first + 1}, static_cast<int>(other - first))) {
    return false;
  }
  Statement summing = gemm;
  summing.summed_factor = factor;
  summing.results.push_back(sums);
  Statement choice{.node = gemm.node, .origins = kernel.origins};
  choice.ways = {{std::move(gemm), std::move(kernel)}, {std::move(summing)}};
  plan.statements[at] = std::move(choice);
  plan.statements.erase(plan.statements.begin() + static_cast<ptrdiff_t>(other));
  return true;
}

} // namespace

void attach_bias_gradients(Plan& plan, const Options& options) {
  for (size_t at = 0; at < plan.statements.size() && !options.deterministic; ++at) {
    if (!is_plain_library_gemm(plan.statements[at], options)) continue;
    const size_t end = std::min(plan.statements.size(), at + kBiasGradientReach);
    for (size_t other = at - std::min(at, kBiasGradientReach); other < end; ++other) {
      if (!offer_sums(plan, at, other)) continue;
      at -= other < at ? 1 : 0;
      break;
    }
  }
}

} // namespace hotpass
