#include "program/account.h"

#include <numeric>
#include <set>

namespace hotpass {
namespace {

class Accountant {
public:
  Accountant(const Program& program, const std::vector<int64_t>& sizes)
      : program_(program), sizes_(sizes), writers_(program.buffer_count),
        bytes_(program.buffer_count) {
    arrive(program.inputs);
  }

  void add(const Action& action) {
    const Summary& summary = action.summary;
    ActionAccount account{action, summary.name};
    for (const Allocation& allocation : action.allocations) measure(allocation.view);
    if (const auto* call = std::get_if<TorchCall>(&action.work)) arrive(call->results);
    std::set<std::pair<std::string_view, std::string_view>> seen;
    for (const Origin* origin : summary.origins) {
      if (seen.emplace(origin->op, origin->line).second) account.origins.push_back(origin);
    }
    for (const BufferUse& use : action.uses) {
      if (use.is_written) {
        writers_[use.buffer] = accounts.size();
        // A copy computes nothing, so it goes by what it writes.
        if (summary.origins.empty())
          account.origins.push_back(&program_.memory.lifetimes[use.buffer].origin);
      } else {
        account.after = std::max(account.after, writers_[use.buffer]);
      }
      account.bytes += std::min(value_of(use.bytes), bytes_[use.buffer]);
    }
    account.flops = value_of(summary.flops);
    if (!sizes_.empty()) {
      account.name += join(summary.shapes, " x ", [&](const Shape& shape) {
        return str('[', join(shape, ", ", [&](Expr size) { return value_of(size); }), ']');
      });
    }
    accounts.push_back(std::move(account));
  }

  std::vector<ActionAccount> accounts;

private:
  /// Elements that share a place, as in a broadcast, count once.
  void measure(const View& view) {
    if (sizes_.empty() || view.kind != Type::tensor) return;
    int64_t bytes = size_of(view.dtype);
    for (int k = 0; k < view.rank; ++k)
      bytes *= sizes_[view.strides + k] == 0 ? 1 : sizes_[view.sizes + k];
    bytes_[view.buffer] = bytes;
  }

  void arrive(const Arrivals& arrivals) {
    for (const Arrival& arrival : arrivals.values) measure(arrival.view);
  }

  int64_t value_of(Expr e) const { return sizes_.empty() ? 0 : program_.sizes.evaluate(e, sizes_); }

  const Program& program_;
  const std::vector<int64_t>& sizes_;
  std::vector<std::optional<size_t>> writers_; ///< For each buffer.
  std::vector<int64_t> bytes_;
};

} // namespace

std::vector<ActionAccount> account_for(const Program& program, const std::vector<int64_t>& sizes) {
  Accountant accountant(program, sizes);
  for (const Action& action : program.actions) accountant.add(action);
  return std::move(accountant.accounts);
}

} // namespace hotpass
