// Moves the fused kernels that follow a template's GEMM into its epilogue:
//
//     #1 = grouped_matmul(#0, #w)          grouped_matmul(#0, #w) with the epilogue
//     kernel: #2 <- silu(load #1)     ->     #2 <- silu(input 0)
//
// Where a library can run the GEMM too, the plan keeps both forms as the ways of one statement.

#include <ranges>
#include <utility>

#include "fusion/dependencies.h"
#include "fusion/epilogue.h"
#include "fusion/group.h"
#include "templates/template.h"

namespace hotpass {
namespace {

/// How many statements after the GEMM a kernel may be.
constexpr size_t kEpilogueReach = 48;
/// To be worth compiling beside a library, an epilogue must save the time of a launch, and about 2%
/// of the GEMM's.
constexpr int64_t kLeastSavedBytes = 4 << 20, kMultiplyAddsPerSavedByte = 6500;

constexpr int64_t kLeastOvertaken = 4;

int64_t multiply_adds_of(const Node& gemm) {
  return (gemm.type().numel() * gemm.value(0)->type.sizes.back()).hint();
}

/// What becomes of the statements after a GEMM.
struct Arrangement {
  enum Fate : uint8_t { free, follows, absorbed };

  Epilogue epilogue;
  std::vector<Fate> fates;
  std::vector<Statement> rests; ///< What is left of the absorbed kernels.
  int64_t saved_bytes = 0;
};

class Absorber {
public:
  Absorber(Plan& plan, const Options& options, size_t at)
      : plan_(plan), at_(at), gemm_(plan.statements[at]), rules_(*gemm_.claimed_by->epilogue),
        has_library_(rules_.has_library(*gemm_.node, options)) {}

  /// Gives the GEMM its epilogue, or leaves it to the library.
  void run() {
    const bool might_pay = pays(kMostSavedPerElement * gemm_.node->type().numel().hint());
    const std::span<Statement> window =
        might_pay ? reach() : std::span(plan_.statements).subspan(at_, 1);
    for (Statement& statement : window.subspan(1))
      after_.emplace_back(statement, static_cast<int>(after_.size()) + 1);
    const DependencyGraph dependencies(window);
    Arrangement best = arrange(dependencies, 0);
    for (Expr distance : part_distances()) {
      Arrangement paired = arrange(dependencies, distance);
      if (paired.saved_bytes > best.saved_bytes) best = std::move(paired);
    }
    if (pays(best.saved_bytes)) return rearrange(dependencies, std::move(best));
    plan_.statements[at_].claimed_by = nullptr;
  }

private:
  static constexpr int64_t kMostSavedPerElement = 16;

  /// Of two GEMMs that a kernel reads, the larger hides the epilogue better. So a much smaller one,
  /// such as a LoRA update, moves ahead.
  bool may_overtake(const Statement& statement) const {
    return statement.node == nullptr || statement.is(Op::held) ||
           (statement.is(Op::matmul) &&
            multiply_adds_of(*statement.node) < multiply_adds_of(*gemm_.node) / kLeastOvertaken);
  }

  bool pays(int64_t saved_bytes) const {
    return !has_library_ ||
           saved_bytes >= std::max(kLeastSavedBytes,
                                   multiply_adds_of(*gemm_.node) / kMultiplyAddsPerSavedByte);
  }

  /// The GEMM, and the statements up to the last kernel nearby that might join it. Views of a
  /// shared buffer go by other names, so nothing may move across a write to one.
  std::span<Statement> reach() const {
    const std::span all = std::span(plan_.statements).subspan(at_);
    std::unordered_set<int> made{gemm_.results[0]};
    size_t count = 1;
    for (size_t k = 1; k < std::min(all.size(), kEpilogueReach); ++k) {
      const bool is_kernel = all[k].node == nullptr;
      bool stops = all[k].is_barrier || all[k].is(Op::finish);
      bool follows = false;
      all[k].for_each_buffer([&](int buffer, bool is_written) {
        stops |= is_written && may_overtake(all[k]) && plan_.buffers[buffer].is_shared;
        follows |= is_kernel && made.contains(buffer);
      });
      if (stops) break;
      if (!follows) continue;
      count = k + 1;
      all[k].for_each_buffer([&](int buffer, bool is_written) {
        if (is_written) made.insert(buffer);
      });
    }
    return all.first(count);
  }

  /// Those that the template can pair, of the distances at which a kernel reads one buffer twice.
  Shape part_distances() const {
    Shape distances;
    auto offer = [&](Expr distance) {
      if (std::ranges::count(distances, distance) == 0 && rules_.pairs(*gemm_.node, distance))
        distances.push_back(distance);
    };
    for (const Group& group : after_) {
      std::unordered_map<int, Expr> firsts;
      for (const Group::Use& use : group.uses()) {
        const Expr gap = use.position - firsts.emplace(use.buffer, use.position).first->second;
        const bool is_large = plan_.buffers[use.buffer].type.numel() == gemm_.node->type().numel();
        if (!is_large || gap == 0) continue;
        // The pieces of a concatenation hide their distance behind divisions.
        offer(gap.has_variables() ? gemm_.node->type().sizes.back() / 2
              : gap.hint() < 0    ? 0 - gap
                                  : gap);
      }
    }
    return distances;
  }

  /// The bytes that a kernel moves, at the traced sizes.
  int64_t traffic_of(const Kernel& kernel, const Epilogue& epilogue) const {
    std::map<std::pair<int, Code>, int64_t> moved;
    for (const Instruction& i : kernel.code) {
      if (!i.is_access()) continue;
      const size_t buffer = i.buffer;
      const Type& type = buffer < plan_.buffers.size()
                             ? plan_.buffers[buffer].type
                             : epilogue.new_buffers[buffer - plan_.buffers.size()];
      moved[{i.buffer, i.code}] =
          std::min(type.bytes_hint(), (kernel.rows * kernel.columns * size_of(i.dtype)).hint());
    }
    int64_t total = 0;
    for (auto [access, bytes] : moved) total = saturating_add(total, bytes);
    return total;
  }

  bool absorb(const Statement& statement, Arrangement& made) const {
    Epilogue larger = made.epilogue;
    std::optional<Kernel> rest = larger.take(statement.kernel);
    if (!rest) return false;
    const int64_t saved = traffic_of(statement.kernel, larger) - traffic_of(*rest, larger);
    if (saved <= 0) return false;
    made.epilogue = std::move(larger);
    made.saved_bytes = saturating_add(made.saved_bytes, saved);
    if (rest->code.empty()) return true;
    made.rests.push_back(statement);
    made.rests.back().kernel = std::move(*rest);
    made.rests.back().apart = "it needs what several tiles of that GEMM compute";
    return true;
  }

  Arrangement arrange(const DependencyGraph& dependencies, Expr part_distance) {
    Arrangement made{Epilogue(gemm_, part_distance, static_cast<int>(plan_.buffers.size()))};
    StatementSet ours(dependencies);
    StatementSet followers(dependencies);
    std::unordered_set<int> our_buffers;
    ours.add(std::array{0});
    gemm_.for_each_buffer([&](int buffer, bool) { our_buffers.insert(buffer); });
    // Timing repeats the statement, so it must not overwrite what it reads.
    auto suits = [&](const Group::Use& use) {
      const Buffer& buffer = plan_.buffers[use.buffer];
      return buffer.type.device == gemm_.node->type().device &&
             !(use.is_written &&
               (our_buffers.contains(use.buffer) || buffer.source != Buffer::allocated));
    };
    for (const Group& group : after_) {
      const bool can_move = !followers.is_tied_to(group.positions()) && may_overtake(group.first());
      const size_t rests = made.rests.size();
      Arrangement::Fate fate = Arrangement::follows;
      if (can_move && !ours.is_tied_to(group.positions())) {
        fate = Arrangement::free;
      } else if (can_move && group.is_kernel() && std::ranges::all_of(group.uses(), suits) &&
                 absorb(group.first(), made)) {
        fate = Arrangement::absorbed;
        ours.add(group.positions());
        for (const Group::Use& use : group.uses()) our_buffers.insert(use.buffer);
      }
      if (fate == Arrangement::follows || made.rests.size() > rests)
        followers.add(group.positions());
      made.fates.push_back(fate);
    }
    return made;
  }

  /// What the epilogue reads moves ahead of the GEMM. The other statements keep their order.
  void rearrange(const DependencyGraph& dependencies, Arrangement made) {
    StatementSet needed(dependencies);
    std::vector<Statement> early, absorbed, late; // All from the last to the first.
    for (size_t k = after_.size(); k-- > 0;) {
      const bool is_absorbed = made.fates[k] == Arrangement::absorbed;
      const bool is_early =
          made.fates[k] == Arrangement::free && needed.is_tied_to(after_[k].positions());
      if (is_absorbed || is_early) needed.add(after_[k].positions());
      (is_absorbed ? absorbed
       : is_early  ? early
                   : late)
          .push_back(std::move(plan_.statements[at_ + 1 + k]));
    }
    for (const Type& type : made.epilogue.new_buffers) plan_.add_buffer({type});

    std::vector<Statement> fused{gemm_};
    fused[0].kernel = std::move(made.epilogue.kernel);
    fused[0].part_distance = made.epilogue.part_distance;
    fused[0].results.clear();
    for (const Statement& statement : absorbed | std::views::reverse)
      std::ranges::copy(statement.origins, std::back_inserter(fused[0].origins));
    std::ranges::move(made.rests, std::back_inserter(fused));
    if (has_library_) {
      gemm_.claimed_by = nullptr;
      absorbed.push_back(gemm_);
      std::ranges::reverse(absorbed);
      Statement choice{.node = gemm_.node, .origins = fused[0].origins};
      choice.ways = {std::move(absorbed), std::move(fused)};
      fused = {std::move(choice)};
    }

    std::ranges::reverse(early);
    std::ranges::move(fused, std::back_inserter(early));
    std::ranges::move(late | std::views::reverse, std::back_inserter(early));
    auto first = plan_.statements.begin() + static_cast<ptrdiff_t>(at_);
    first = plan_.statements.erase(first, first + std::ssize(after_) + 1);
    plan_.statements.insert(first, std::move_iterator(early.begin()),
                            std::move_iterator(early.end()));
  }

  Plan& plan_;
  const size_t at_;
  Statement gemm_;
  const EpilogueRules& rules_;
  const bool has_library_;
  std::vector<Group> after_;
};

/// Goes from the end, so that it is known which buffers a later statement reads.
void drop_unread_stores(std::vector<Statement>& statements, std::vector<bool>& is_read) {
  for (Statement& statement : statements | std::views::reverse) {
    // The fused way is the last, so it comes first, and the other's reads do not count for it.
    for (std::vector<Statement>& way : statement.ways | std::views::reverse)
      drop_unread_stores(way, is_read);
    if (statement.has_epilogue()) {
      for (Instruction& i : statement.kernel.code) {
        if (i.code == Code::store && !is_read[i.buffer]) i = {};
      }
      statement.kernel = pruned(statement.kernel);
    }
    statement.for_each_buffer(
        [&](int buffer, bool is_written) { is_read[buffer] = is_read[buffer] || !is_written; });
  }
}

} // namespace

void attach_epilogues(Plan& plan, const Options& options) {
  auto awaits_epilogue = [](const Statement& statement) {
    return statement.claimed_by != nullptr && statement.claimed_by->epilogue != nullptr &&
           !statement.has_epilogue();
  };
  for (size_t k = 0; k < plan.statements.size(); ++k) {
    // Another GEMM may move into its place.
    while (awaits_epilogue(plan.statements[k])) Absorber(plan, options, k).run();
  }
  std::vector<bool> is_read(plan.buffers.size());
  drop_unread_stores(plan.statements, is_read);
}

} // namespace hotpass
