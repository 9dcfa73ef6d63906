// Moves the stages that follow a grouped GEMM into its epilogue. See kernel/epilogue.h.

#include "fusion/epilogues.h"

#include "fusion/group.h"
#include "kernel/epilogue.h"
#include "passes/placement.h"
#include "templates/grouped_gemm/lower.h"

namespace hotpass {
namespace {

/// How many statements after the product a stage may be.
constexpr size_t kEpilogueReach = 48;
/// A stage may cover the epilogue's columns several times over, as a concatenation does.
constexpr int kMostPieces = 4;
/// The tensor cores' results leave few registers, and there are few warps to share the work.
constexpr int kMostLoadedBytes = 6, kMostCost = 160, kCostliestMath = 16;

/// An epilogue that is being put together.
class Epilogue {
public:
  /// It starts by storing the product, so that later loads of that get its value.
  Epilogue(const Type& result, int buffer, int parts) : device_(result.device), parts_(parts) {
    Expr width = result.sizes.back();
    KernelBuilder out(product(Shape(result.sizes.begin(), result.sizes.end() - 1)), width / parts);
    for (int part = 0; part < parts; ++part) {
      out.store(buffer, out.kernel.row() * width + part * out.kernel.columns + out.kernel.column(),
                out.add({.code = Code::product, .dtype = result.dtype, .buffer = part}),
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
  Expr tiles() const { return ceil_div(kernel.columns, kEpilogueColumns / parts_); }

  KernelBuilder copy() const {
    KernelBuilder out(kernel.rows, kernel.columns);
    out.splice(kernel, kernel.row(), kernel.column());
    return out;
  }

  bool accept(const KernelBuilder& out) {
    Kernel larger = pruned(out.kernel);
    if (!can_run(larger)) return false;
    kernel = std::move(larger);
    return true;
  }

  bool can_run(const Kernel& candidate) const {
    int cost = 0;
    int loaded_bytes = 0;
    auto is_position = [&](Id id) { return id != kNone && candidate.code[id].code == Code::index; };
    for (const Instruction& i : candidate.code) {
      bool is_sum = i.code == Code::reduce_row && i.math == Math::add && i.dtype == DType::f32;
      if (std::any_of(i.operands.begin() + (i.is_access() ? 1 : 0), i.operands.end(), is_position))
        return false;
      if (i.is_access()) {
        if (!can_access(candidate, i)) return false;
        if (i.code == Code::load && uses_variable(position_of(candidate, i), kColumn))
          loaded_bytes += size_of(i.dtype);
      } else if (i.code == Code::math && info(i.math).cost <= kCostliestMath) {
        cost += info(i.math).cost;
      } else if (i.code != Code::constant && i.code != Code::index && i.code != Code::product &&
                 !is_sum) {
        return false;
      }
    }
    return cost <= kMostCost && loaded_bytes <= kMostLoadedBytes &&
           std::ranges::count_if(candidate.code, &Instruction::is_access) <= kMostEpilogueAccesses;
  }

  /// A lane reaches 8 columns at once, or one value for its row.
  bool can_access(const Kernel& candidate, const Instruction& i) const {
    bool is_load = i.code == Code::load;
    auto overwrites = [&](const Instruction& other) {
      return other.code == Code::store && other.buffer == i.buffer;
    };
    if (is_load ? i.operands[1] != kNone || std::ranges::any_of(candidate.code, overwrites)
                : i.scattered) {
      return false;
    }
    std::optional<Place> place = place_of(candidate, i, device_);
    if (!place) return false;
    if (place->type.strides[1] == 0) return is_load || i.level == Level::row;
    return place->type.strides[1] == 1 && size_of(i.dtype) >= 2 && has_aligned_rows(place->type, 1);
  }

  Device device_;
  int parts_;
};

/// What becomes of the statements after a product.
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

  /// Gives the product at `at` its epilogue, and returns where it then is.
  size_t run(size_t at) {
    std::vector<Group> after;
    for (size_t k = at + 1;
         k < plan_.statements.size() && k <= at + kEpilogueReach && !stops(plan_.statements[k]);
         ++k)
      after.emplace_back(plan_.statements[k]);
    Statement product = plan_.statements[at];
    Arrangement best = arrange(product, after, 1);
    const Type& result = product.node->type();
    if (result.rank() == 2 && proves_multiple(result.sizes[1], 16)) {
      if (Arrangement gated = arrange(product, after, 2); gated.taken() > best.taken())
        best = std::move(gated);
    }

    product.kernel = best.epilogue.kernel;
    product.results.clear();
    // What the epilogue reads must be there first. The other statements keep their order.
    Footprint needed;
    needed.add(Group(product));
    std::vector<Statement> early;
    std::vector<Statement> late;
    for (size_t k = after.size(); k-- > 0;) {
      Statement& statement = plan_.statements[at + 1 + k];
      bool is_sum = best.rest_of_sum && best.rest_of_sum->first == k;
      if (is_sum || best.fates[k] == Arrangement::absorbed)
        product.origins.insert(product.origins.begin(), statement.origins.begin(),
                               statement.origins.end());
      if (is_sum) {
        statement.kernel = best.rest_of_sum->second;
        plan_.add_buffer({best.epilogue.partial_type()});
      }
      if (best.fates[k] == Arrangement::absorbed) continue;
      bool is_early = best.fates[k] == Arrangement::free && needed.holds_back(after[k]);
      if (is_early) needed.add(after[k]);
      (is_early ? early : late).push_back(std::move(statement));
    }
    late.push_back(std::move(product));
    std::ranges::move(early, std::back_inserter(late));
    auto first = plan_.statements.begin() + static_cast<ptrdiff_t>(at);
    plan_.statements.erase(std::move(late.rbegin(), late.rend(), first),
                           first + std::ssize(after) + 1);
    return at + early.size();
  }

private:
  /// Views of a shared buffer go by other names, so nothing may move across a write to one.
  bool stops(Statement& statement) const {
    bool stops =
        statement.is_barrier || (statement.node != nullptr && statement.node->op == Op::finish);
    statement.for_each_buffer([&](int buffer, bool is_written) {
      stops |= is_written && statement.node == nullptr && plan_.buffers[buffer].is_shared;
    });
    return stops;
  }

  Arrangement arrange(const Statement& product, const std::vector<Group>& after, int parts) const {
    const Type& result = product.node->type();
    Arrangement made{Epilogue(result, product.results[0], parts)};
    Footprint ours;
    Footprint followers;
    ours.add(Group(product));
    for (const Group& group : after) {
      const Kernel& stage = group.first().kernel;
      Arrangement::Fate fate = Arrangement::follows;
      bool can_move =
          !followers.holds_back(group) && (group.is_kernel() || group.first().node->op == Op::held);
      auto suits = [&](const Group::Use& use) {
        const Buffer& buffer = plan_.buffers[use.buffer];
        return buffer.type.device == result.device &&
               !(use.is_written && (ours.has(use.buffer) || buffer.source != Buffer::allocated));
      };
      if (can_move && !ours.holds_back(group)) {
        fate = Arrangement::free;
      } else if (can_move && std::ranges::all_of(group.uses(), suits)) {
        if (!stage.has(Code::reduce_row)) {
          if (made.epilogue.take_flat(stage)) fate = Arrangement::absorbed;
        } else if (auto rest =
                       made.epilogue.take_sum(stage, static_cast<int>(plan_.buffers.size()))) {
          made.rest_of_sum = {made.fates.size(), std::move(*rest)};
        }
      }
      if (fate != Arrangement::free) (fate == Arrangement::absorbed ? ours : followers).add(group);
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

std::optional<Place> place_of(const Kernel& epilogue, const Instruction& access, Device device) {
  Type type{.dtype = access.dtype, .device = device, .sizes = {epilogue.rows, epilogue.columns}};
  auto strided = as_strided({nullptr, {position_of(epilogue, access)}, 1}, type, {1});
  return strided ? std::optional(Place{access.buffer, *strided}) : std::nullopt;
}

void attach_epilogues(Plan& plan, const Options& options) {
  bool has_any = false;
  for (size_t k = 0; k < plan.statements.size(); ++k) {
    const Node* node = plan.statements[k].node;
    if (node == nullptr || !is_grouped_on_hopper(*node, options)) continue;
    k = Absorber(plan).run(k);
    has_any = true;
  }
  if (has_any) drop_unread_stores(plan);
}

} // namespace hotpass
