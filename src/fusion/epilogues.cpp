// Moves the kernels that follow a template's GEMM into its epilogue (kernel/hook.h):
//
//     #1 = grouped_matmul(#0, #w)          grouped_matmul(#0, #w) with the epilogue
//     kernel: #2 <- silu(load #1)     ->     #2 <- silu(input 0)

#include <utility>

#include "fusion/dependencies.h"
#include "fusion/group.h"
#include "templates/template.h"

namespace hotpass {
namespace {

/// How many statements after the GEMM a stage may be.
constexpr size_t kEpilogueReach = 48;
/// A stage may cover the epilogue's columns several times over, as a concatenation does.
constexpr int kMostPieces = 4;

/// An epilogue that is being put together.
class Epilogue {
public:
  /// It starts by storing the result, so that later loads of that get its value.
  Epilogue(const EpilogueRules& rules, const Type& result, int buffer, int parts)
      : rules_(&rules), device_(result.device), parts_(parts) {
    Expr width = result.sizes.back();
    KernelBuilder out(product(Shape(result.sizes.begin(), result.sizes.end() - 1)), width / parts);
    for (int part = 0; part < parts; ++part) {
      out.store(buffer, out.kernel.row() * width + part * out.kernel.columns + out.kernel.column(),
                out.add({.code = Code::input, .dtype = result.dtype, .buffer = part}),
                Level::element);
    }
    kernel = std::move(out.kernel);
  }

  /// Takes a stage with no reduction, if it can.
  bool take_flat(const Kernel& stage) {
    for (int pieces = 1; pieces <= kMostPieces; ++pieces) {
      if (stage.rows != 1 || stage.columns != kernel.rows * kernel.columns * pieces) continue;
      KernelBuilder out = copy();
      for (int k = 0; k < pieces; ++k)
        out.splice(stage, 0, (kernel.row() * pieces + k) * kernel.columns + kernel.column());
      return accept(out);
    }
    return false;
  }

  /// Takes a stage that sums rows, if it can, with the sums of the tiles going to the buffer
  /// `partial`. Gives the stage that adds those up.
  std::optional<Kernel> take_sum(const Kernel& stage, int partial) {
    if (stage.rows != kernel.rows || stage.columns != kernel.columns || !tiles().constant() ||
        kernel.has(Code::reduce_row)) {
      return std::nullopt;
    }
    KernelBuilder out = copy();
    out.splice(stage, kernel.row(), kernel.column(), [&](Id, Instruction& i) -> std::optional<Id> {
      if (i.code != Code::store) return std::nullopt;
      out.store(partial, kernel.row() * tiles(), i.operands[1], Level::row);
      return kNone;
    });
    if (!accept(out)) return std::nullopt;

    const Instruction& store = stage.code.back();
    KernelBuilder rest(1, kernel.rows);
    Expr row = rest.kernel.column();
    Id total = rest.load(partial, DType::f32, row * tiles());
    for (int64_t k = 1; k < tiles().hint(); ++k)
      total = rest.math(Math::add, DType::f32, total,
                        rest.load(partial, DType::f32, row * tiles() + k));
    rest.store(store.buffer, Substitution(kRow, row)(position_of(stage, store)), total,
               Level::element);
    return std::move(rest.kernel);
  }

  Type partial_type() const {
    return dense({.dtype = DType::f32, .device = device_, .sizes = {kernel.rows, tiles()}});
  }

  Kernel kernel;

private:
  Expr tiles() const { return ceil_div(kernel.columns, rules_->tile_columns / parts_); }

  KernelBuilder copy() const {
    KernelBuilder out(kernel.rows, kernel.columns);
    out.splice(kernel, kernel.row(), kernel.column());
    return out;
  }

  bool accept(const KernelBuilder& out) {
    Kernel larger = pruned(out.kernel);
    if (!rules_->refusal(larger, device_).empty()) return false;
    kernel = std::move(larger);
    return true;
  }

  const EpilogueRules* rules_;
  Device device_;
  int parts_;
};

/// What becomes of the statements after a GEMM.
struct Arrangement {
  enum Fate : uint8_t { free, follows, absorbed };

  Epilogue epilogue;
  std::vector<Fate> fates;
  std::optional<std::pair<size_t, Kernel>> rest_of_sum; ///< The statement that it replaces.

  auto taken() const { return std::ranges::count(fates, absorbed) + (rest_of_sum ? 1 : 0); }
};

class Absorber {
public:
  explicit Absorber(Plan& plan) : plan_(plan) {}

  /// Gives the GEMM at `at` its epilogue, and returns where it then is.
  size_t run(size_t at) {
    std::vector<Group> after;
    for (size_t k = at + 1;
         k < plan_.statements.size() && k <= at + kEpilogueReach && !stops(plan_.statements[k]);
         ++k)
      after.emplace_back(plan_.statements[k], static_cast<int>(k - at));
    const DependencyGraph dependencies(std::span(plan_.statements).subspan(at, after.size() + 1));
    Statement gemm = plan_.statements[at];
    Arrangement best = arrange(gemm, after, dependencies, 1);
    if (gemm.claimed_by->epilogue->pairs_halves(*gemm.node)) {
      if (Arrangement gated = arrange(gemm, after, dependencies, 2); gated.taken() > best.taken())
        best = std::move(gated);
    }
    gemm.kernel = best.epilogue.kernel;
    gemm.results.clear();

    // What the epilogue reads must be there first. The other statements keep their order.
    StatementSet needed(dependencies);
    std::vector<Statement> early;
    std::vector<Statement> late;
    for (size_t k = after.size(); k-- > 0;) {
      Statement& statement = plan_.statements[at + 1 + k];
      bool is_sum = best.rest_of_sum && best.rest_of_sum->first == k;
      if (is_sum || best.fates[k] == Arrangement::absorbed) {
        gemm.origins.insert(gemm.origins.begin(), statement.origins.begin(),
                            statement.origins.end());
        needed.add(after[k].positions());
      }
      if (is_sum) {
        statement.kernel = best.rest_of_sum->second;
        plan_.add_buffer({best.epilogue.partial_type()});
      }
      if (best.fates[k] == Arrangement::absorbed) continue;
      bool is_early = best.fates[k] == Arrangement::free && needed.is_tied_to(after[k].positions());
      if (is_early) needed.add(after[k].positions());
      (is_early ? early : late).push_back(std::move(statement));
    }
    late.push_back(std::move(gemm));
    std::ranges::move(early, std::back_inserter(late));
    auto first = plan_.statements.begin() + static_cast<ptrdiff_t>(at);
    plan_.statements.erase(std::move(late.rbegin(), late.rend(), first),
                           first + std::ssize(after) + 1);
    return at + early.size();
  }

private:
  /// Views of a shared buffer go by other names, so nothing may move across a write to one.
  bool stops(Statement& statement) const {
    bool stops = statement.is_barrier || statement.is(Op::finish);
    statement.for_each_buffer([&](int buffer, bool is_written) {
      stops |= is_written && statement.node == nullptr && plan_.buffers[buffer].is_shared;
    });
    return stops;
  }

  Arrangement arrange(Statement& gemm, const std::vector<Group>& after,
                      const DependencyGraph& dependencies, int parts) const {
    const Type& result = gemm.node->type();
    Arrangement made{Epilogue(*gemm.claimed_by->epilogue, result, gemm.results[0], parts)};
    StatementSet ours(dependencies);
    StatementSet followers(dependencies);
    std::unordered_set<int> our_buffers;
    ours.add(std::array{0});
    gemm.for_each_buffer([&](int buffer, bool) { our_buffers.insert(buffer); });
    for (const Group& group : after) {
      const Kernel& stage = group.first().kernel;
      Arrangement::Fate fate = Arrangement::follows;
      bool can_move = !followers.is_tied_to(group.positions()) &&
                      (group.is_kernel() || group.first().is(Op::held));
      auto suits = [&](const Group::Use& use) {
        const Buffer& buffer = plan_.buffers[use.buffer];
        return buffer.type.device == result.device &&
               !(use.is_written &&
                 (our_buffers.contains(use.buffer) || buffer.source != Buffer::allocated));
      };
      if (can_move && !ours.is_tied_to(group.positions())) {
        fate = Arrangement::free;
      } else if (can_move && std::ranges::all_of(group.uses(), suits)) {
        if (!stage.has(Code::reduce_row)) {
          if (made.epilogue.take_flat(stage)) fate = Arrangement::absorbed;
        } else if (auto rest =
                       made.epilogue.take_sum(stage, static_cast<int>(plan_.buffers.size()))) {
          made.rest_of_sum = {made.fates.size(), std::move(*rest)};
        }
      }
      if (fate == Arrangement::follows) followers.add(group.positions());
      if (fate == Arrangement::absorbed) {
        ours.add(group.positions());
        for (const Group::Use& use : group.uses()) our_buffers.insert(use.buffer);
      }
      made.fates.push_back(fate);
    }
    return made;
  }

  Plan& plan_;
};

/// From the end, so that it is known which buffers a later statement reads.
void drop_unread_stores(Plan& plan) {
  std::vector<bool> is_read(plan.buffers.size());
  for (auto statement = plan.statements.rbegin(); statement != plan.statements.rend();
       ++statement) {
    if (statement->has_epilogue()) {
      for (Instruction& i : statement->kernel.code) {
        if (i.code == Code::store && !is_read[i.buffer]) i = {};
      }
      statement->kernel = pruned(statement->kernel);
    }
    statement->for_each_buffer(
        [&](int buffer, bool is_written) { is_read[buffer] = is_read[buffer] || !is_written; });
  }
}

} // namespace

void attach_epilogues(Plan& plan) {
  bool has_any = false;
  for (size_t k = 0; k < plan.statements.size(); ++k) {
    const KernelTemplate* claimed_by = plan.statements[k].claimed_by;
    if (claimed_by == nullptr || claimed_by->epilogue == nullptr) continue;
    k = Absorber(plan).run(k);
    has_any = true;
  }
  if (has_any) drop_unread_stores(plan);
}

} // namespace hotpass
