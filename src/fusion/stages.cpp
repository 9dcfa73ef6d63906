#include <set>
#include <unordered_set>

#include "fusion/plan.h"
#include "ir/scan.h"
#include "kernel/formula.h"
#include "kernel/scan.h"
#include "passes/storage.h"
#include "templates/template.h"

namespace hotpass {
namespace {

/// The last operator that computed or rearranged the elements that `node` keeps.
const Origin* origin_of_elements(const Node& node) {
  bool only_keeps = node.op == Op::buffer || node.op == Op::output;
  const Node& maker = only_keeps ? *node.operands[0]->node : node;
  return (maker.origin->op.empty() ? node : maker).origin.get();
}

class Stages {
public:
  Stages(const Graph& graph, const Options& options)
      : options_(options), stored_(choose_stored(graph)), places_(graph) {}

  void visit(const Node& node) {
    if (node.op == Op::assign) return assign(node);
    if (node.op == Op::finish) {
      for (Statement& write : writes_) plan.statements.push_back(std::move(write));
    }
    if (is_statement(node.op)) return external(node);
    if (node.op == Op::scan) return scan(node);
    const Value* value = &node.results[0];
    if (node.op == Op::alias) {
      places_[value] = {places_[node.operands[0]].buffer, value->type};
      places_[value].type.offset = value->type.offset + places_[node.operands[0]].type.offset;
      return;
    }
    if (!stored_[value]) return;
    Place place = allocate(has_layout(node.op) ? value->type : dense(value->type, value->order()));
    plan.buffers[place.buffer].is_output = node.op == Op::output;
    plan.buffers[place.buffer].origin = origin_of_elements(node);
    if (node.op == Op::reduce && !is_unrolled(node)) {
      reduce(node, place);
    } else {
      compute(node, place);
    }
    if (node.op == Op::scatter) scatter(node, place);
    places_[value] = place;
  }

  Plan plan;

private:
  Place allocate(const Type& type) { return {plan.add_buffer({type}), type}; }

  void push(std::optional<Statement> statement) {
    if (statement) plan.statements.push_back(std::move(*statement));
  }

  static Statement statement_of(FormulaWriter& out, Device device) {
    return {.kernel = pruned(out.kernel), .device = device, .origins = std::move(out.origins)};
  }

  /// A kernel of one row that walks `place` in memory order and stores `formula` there.
  template <class Formula>
  std::optional<Statement> fill(const Place& place, const Formula& formula) {
    const Type& type = place.type;
    if (type.numel() == 0) return std::nullopt;
    FormulaWriter out(places_, 1, type.numel());
    Shape at = unflatten(out.kernel.column(), type.sizes, order_of(type));
    Id value = formula(out, at);
    Expr position = position_in(place, at);
    out.store(place.buffer, position, value, Level::element);
    const Instruction& source = out.kernel.code[value];
    auto is_whole = [&](int buffer) {
      const Type& all = plan.buffers[buffer].type;
      return all.numel() == type.numel() && all.device == type.device && is_dense(all);
    };
    bool is_copy = source.code == Code::load && source.operands[1] == kNone &&
                   position == out.kernel.column() && out.expr_of(source.operands[0]) == position &&
                   is_whole(source.buffer) && is_whole(place.buffer);
    Statement statement = statement_of(out, type.device);
    statement.is_copy = is_copy && !statement.kernel.has(Code::require);
    return statement;
  }

  /// One kernel fills the place, unless it is a concatenation whose pieces can each join the kernel
  /// of a reduction. The gradients of normalized queries and keys are such pieces.
  void compute(const Node& node, const Place& place) {
    std::optional<Statement> whole =
        fill(place, [&](FormulaWriter& out, const Shape& at) { return out.compute(node, at); });
    if (!whole) return;
    const Expr count = place.type.numel();
    bool may_gain = false;
    for (const auto& [buffer, reduced] : reductions_read_by(*whole)) {
      if (plan.buffers[buffer].type.numel() == count) reduced_[place.buffer] = reduced;
      may_gain |= reduced.hint() < count.hint() && node.op != Op::scatter;
    }
    for (int axis = 0; may_gain && axis < place.type.rank(); ++axis) {
      if (compute_in_pieces(node, place, axis)) return;
    }
    push(std::move(whole));
  }

  bool compute_in_pieces(const Node& node, const Place& place, int axis) {
    std::vector<Statement> pieces;
    bool gains = false;
    for (int64_t start = 0; const int64_t end : piece_ends(node, place.type, axis)) {
      Place piece = place;
      piece.type.sizes[axis] = end - start;
      piece.type.offset = piece.type.offset + start * place.type.strides[axis];
      auto formula = [&](FormulaWriter& out, Shape at) {
        at[axis] = at[axis] + start;
        return out.compute(node, at);
      };
      pieces.push_back(fill(piece, formula).value());
      for (const auto& [_, reduced] : reductions_read_by(pieces.back()))
        gains |= reduced == piece.type.numel();
      start = end;
    }
    if (gains) std::ranges::move(pieces, std::back_inserter(plan.statements));
    return gains;
  }

  std::vector<std::pair<int, Expr>> reductions_read_by(const Statement& statement) const {
    std::vector<std::pair<int, Expr>> read;
    for (const Instruction& i : statement.kernel.code) {
      if (i.code == Code::load && reduced_.contains(i.buffer))
        read.emplace_back(*reduced_.find(i.buffer));
    }
    return read;
  }

  /// The positions along `axis` at which a condition in the node's formula changes once and for
  /// all, and the axis's end. None if it has no such position, or too many.
  std::set<int64_t> piece_ends(const Node& node, const Type& type, int axis) const {
    constexpr int64_t kWidest = 1 << 16;
    constexpr size_t kMostPieces = 4;
    const int64_t width = type.sizes[axis].constant().value_or(0);
    if (width == 0 || width > kWidest) return {};
    Order others = order_of(type);
    const int64_t step = others.back() == axis ? 8 : 1; // No piece starts within a vector.
    std::erase(others, axis);
    FormulaWriter out(places_, product(pick(type.sizes, others)), width);
    Shape at = unflatten(out.kernel.row(), type.sizes, others);
    at[axis] = out.kernel.column();
    out.compute(node, at);
    std::set<int64_t> ends{width};
    std::unordered_set<const Atom*> seen;
    auto note = [&](const Atom& atom) {
      if (atom.kind != Atom::nonneg || !uses_variable(atom.a, kColumn) ||
          !seen.insert(&atom).second)
        return;
      auto holds = [&](int64_t column) {
        return evaluate(Expr(atom), [&](const Atom& leaf) {
          return leaf.kind == Atom::symbol ? leaf.hint : leaf.id == kColumn ? column : 0;
        });
      };
      std::vector<int64_t> changes;
      for (int64_t column = step; column < width && changes.size() < 2; column += step) {
        if (holds(column) != holds(column - step)) changes.push_back(column);
      }
      if (changes.size() == 1) ends.insert(changes[0]);
    };
    for (const Instruction& i : out.kernel.code) {
      if (i.code == Code::index && i.dtype == DType::boolean) for_each_atom(i.expr, note);
    }
    return ends.size() > 1 && ends.size() <= kMostPieces ? ends : std::set<int64_t>();
  }

  std::optional<Statement> copy(const Place& to, const Value* value) {
    return fill(to, [&](FormulaWriter& out, const Shape& at) { return out.element(value, at); });
  }

  /// A kernel over the elements of a node's operand, with these axes as its rows and its columns.
  struct Domain {
    Domain(const PerValue<Place>& places, const Node& node, const Order& down, const Order& across)
        : sizes(node.operands[0]->type.sizes),
          out(places, product(pick(sizes, down)), product(pick(sizes, across))),
          at(unflatten(out.kernel.row(), sizes, down)) {
      out.origins.push_back(node.origin.get());
      Shape columns = unflatten(out.kernel.column(), sizes, across);
      for (int axis : across) at[axis] = columns[axis];
    }
    const Shape& sizes;
    FormulaWriter out;
    Shape at;
  };

  /// Vectors follow the axis that is innermost in memory, so a reduction that keeps that axis runs
  /// down columns.
  void reduce(const Node& node, const Place& place) {
    const Value* source = node.operands[0];
    Shape named = node.arguments[0].shape();
    Order combined;
    Order kept;
    bool along_rows = true;
    for (int axis : source->order()) {
      bool is_named = std::find(named.begin(), named.end(), Expr(axis)) != named.end();
      (is_named ? combined : kept).push_back(axis);
      if (source->type.sizes[axis] != 1) along_rows = is_named;
    }
    auto [sizes, out, at] =
        Domain(places_, node, along_rows ? kept : combined, along_rows ? combined : kept);
    Id value = out.add({.code = along_rows ? Code::reduce_row : Code::reduce_column,
                        .dtype = place.type.dtype,
                        .math = node.math,
                        .operands = {out.element(source, at), kNone, kNone}});
    for (int axis : combined) at[axis] = 0;
    if (along_rows) reduced_[place.buffer] = source->type.numel();
    out.store(place.buffer, position_in(place, at), value, along_rows ? Level::row : Level::column);
    push(statement_of(out, place.type.device));
  }

  void scan(const Node& node) {
    const Order order = node.results[0].order();
    const Order own{scan_axis(node)};
    Order others = order;
    std::erase(others, own[0]);
    const bool is_down = scans_columns(node);
    auto [sizes, out, at] = Domain(places_, node, is_down ? own : others, is_down ? others : own);
    std::vector<Id> members;
    members.reserve(node.operands.size());
    for (const Value* operand : node.operands) members.push_back(out.element(operand, at));
    members = add_scan(out, is_down ? Code::scan_column : Code::scan_row, node, members);
    for (size_t k = 0; k < members.size(); ++k) {
      const Place& place = places_[&node.results[k]] = allocate(dense(node.results[k].type, order));
      plan.buffers[place.buffer].origin = node.origin.get();
      out.store(place.buffer, position_in(place, at), members[k], Level::element);
    }
    push(statement_of(out, node.type().device));
  }

  void scatter(const Node& node, const Place& place) {
    const Value* values = node.operands[1];
    FormulaWriter out(places_, 1, values->type.numel());
    out.origins.push_back(node.origin.get());
    // Where elements overwrite each other the last one wins, so they go in eager's order.
    Order order = node.math == Math::second ? row_major(values->type.rank()) : values->order();
    Shape at = unflatten(out.kernel.column(), values->type.sizes, order);
    Id position = out.index(position_in(place, out.follow_indices(node, at)));
    out.add({.code = Code::store,
             .dtype = place.type.dtype,
             .math = node.math,
             .operands = {position, out.element(values, at), kNone},
             .buffer = place.buffer,
             .scattered = true});
    push(statement_of(out, place.type.device));
  }

  /// Every reader of a parameter sees its old value, so the new one waits in a buffer until the
  /// end. Fusion does away with that buffer where it can.
  void assign(const Node& node) {
    const Place& target = places_[node.operands[0]];
    Place waiting = allocate(dense(target.type, order_of(target.type)));
    push(copy(waiting, node.operands[1]));
    auto write = fill(target, [&](FormulaWriter& out, const Shape& at) {
      return out.load(waiting.buffer, waiting.type.dtype, position_in(waiting, at));
    });
    if (write) writes_.push_back(std::move(*write));
  }

  void external(const Node& node) {
    Statement statement{
        .node = &node, .claimed_by = template_for(node, options_), .is_barrier = node.has_effect()};
    for (const Value* operand : node.operands) {
      statement.operands.push_back(places_[operand]);
      plan.buffers[statement.operands.back().buffer].is_shared |= node.marks.aliases;
    }
    size_t first_inplace = node.results.size() - node.inplace.size();
    for (size_t k = 0; k < node.results.size(); ++k) {
      const Type& type = node.results[k].type;
      Buffer::Source source = statement.goes_to_torch() ? Buffer::returned
                              : is_external(node.op)    ? Buffer::allocated
                                                        : Buffer::given;
      if (k >= first_inplace) source = Buffer::allocated;
      Place place{plan.add_buffer({type, source, node.marks.aliases && k < first_inplace}), type};
      if (k >= first_inplace) {
        int operand = node.arguments[node.inplace[k - first_inplace]].as<Argument::Operand>().index;
        HOTPASS_CHECK(type.kind == Type::tensor, node.name,
                      " writes into something that is not a plain tensor");
        push(copy(place, node.operands[operand]));
        statement.operands[operand] = place;
      }
      statement.results.push_back(place.buffer);
      places_[&node.results[k]] = place;
    }
    plan.statements.push_back(std::move(statement));
  }

  const Options& options_;
  PerValue<bool> stored_;
  PerValue<Place> places_;
  std::vector<Statement> writes_;
  /// For each buffer that holds a reduction of rows or a function of one, how many elements went
  /// into that.
  std::unordered_map<int, Expr> reduced_;
};

} // namespace

Plan make_stages(const Graph& graph, const Options& options) {
  Stages stages(graph, options);
  for (const auto& node : graph.nodes()) stages.visit(*node);
  return std::move(stages.plan);
}

} // namespace hotpass
