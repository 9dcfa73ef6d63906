#include "templates/attention/library_race.h"

namespace hotpass {
namespace {

constexpr int kRepeatsBeforeTiming = 2;
constexpr size_t kLibraries = 2;
/// Below this many multiply-adds, a call through torch costs more than a library could gain.
constexpr double kLeastWork = 2e10;

} // namespace

bool LibraryRace::recurs(const std::string& shape) {
  const std::scoped_lock lock(mutex_);
  repeats_ = shape == last_shape_ ? std::min(repeats_ + 1, kRepeatsBeforeTiming) : 0;
  last_shape_ = shape;
  return repeats_ == kRepeatsBeforeTiming;
}

void LibraryRace::run(const AttentionProblem& p, Queue& queue, const std::function<void()>& ours) {
  const bool is_causal = p.lookahead == 0 && p.queries == p.keys;
  const double work = static_cast<double>(p.batch * p.query_heads * p.queries) *
                      static_cast<double>(p.keys * (p.qk_width + p.value_width));
  if (work < kLeastWork || p.lookback < p.queries || (!is_causal && p.lookahead < p.keys))
    return ours();
  const std::string shape = str("attention ", tensors_.size(), ' ', element_, ' ', is_causal, ' ',
                                join(std::array{p.batch, p.query_heads, p.key_heads, p.queries,
                                                p.keys, p.qk_width, p.value_width}));
  if (!recurs(shape) || !queue.is_direct()) return ours();

  auto run = [&](size_t way) {
    if (way == 0) return ours(), true;
    std::vector<Argument> arguments{static_cast<int>(way - 1), is_causal,
                                    static_cast<double>(p.scale)};
    arguments.insert(arguments.end(), tensors_.begin(), tensors_.end());
    return queue.call_host("runtime.attend", arguments);
  };
  if (!run(queue.fastest(shape, 1 + kLibraries, run))) ours();
}

} // namespace hotpass
