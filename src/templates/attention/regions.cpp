#include "templates/attention/regions.h"

#include "ir/rewriter.h"
#include "passes/placement.h"

namespace hotpass {
namespace {

// In the units of `MathInfo::cost`.
constexpr int kCostToRepeat = 16, kCostToAvoidMatrix = 400, kCostOfGather = 20;

/// If `x` is a view of a gather or a require, that node on views of its operands. Else as `opened`.
Tensor opened_further(Tensor x) {
  x = opened(x);
  const Window window = window_of(x.value());
  const Node& source = *window.source->node;
  if (window.source == x.value() || window.valid != 1) return x;
  auto viewed = [&](Value* v) { return x.with(v).view(x.sizes(), window.map); };
  if (source.op == Op::require) {
    Node node =
        source.with({viewed(source.operands[0]).value(), viewed(source.operands[1]).value()});
    return x.with(x.builder().single(std::move(node), x.value()->type));
  }
  if (source.op != Op::gather) return x;
  const Shape extents = source.arguments[1].shape();
  Shape variables = window.map, map = source.arguments[0].shape();
  std::vector<Value*> indices;
  for (size_t k = 0; k < extents.size(); ++k) {
    variables.push_back(Expr::variable(x.rank() + static_cast<int>(k), extents[k]));
    indices.push_back(viewed(source.operands[1 + k]).value());
  }
  Substitution substitute(variables);
  for (Expr& e : map) e = substitute(e);
  return x.with(x.builder().gather(source.operands[0], x.sizes(), map, indices, extents));
}

int varying_axes(Tensor x) {
  return static_cast<int>(
      std::ranges::count_if(row_major(x.rank()), [&](int k) { return varies_along(x, k); }));
}

bool is_formula(const Node& node) { return node.op == Op::constant || node.op == Op::index; }

bool can_inline(const Node& node) {
  return node.op == Op::pointwise || node.op == Op::gather || node.op == Op::require;
}

/// Those that have the sizes of the node's result.
std::span<Value* const> elementwise_operands(const Node& node) {
  return std::span(node.operands).subspan(node.op == Op::gather ? 1 : 0);
}

class Outliner {
public:
  Outliner(const std::vector<Tensor>& inputs, bool avoids_matrices)
      : avoids_matrices_(avoids_matrices) {
    for (const Tensor& input : inputs) {
      inside_[input.value()] = parameter(input.value());
      takes_input_[input.value()] = true;
    }
  }

  ScoreRegion run(const std::vector<Tensor>& results) {
    Node finish{.op = Op::finish};
    Argument::List list;
    for (const Tensor& result : results) list.push_back(finish.refer(inside(result)));
    finish.arguments.emplace_back(std::move(list));
    out_.add(std::move(finish), {});

    Graph sorted("region");
    Rewriter copier(draft_, sorted);
    for (bool wants_parameters : {true, false}) {
      for (const auto& node : draft_.nodes()) {
        if ((node->op == Op::parameter) == wants_parameters) copier.keep(*node);
      }
    }
    return {std::make_shared<const Graph>(std::move(sorted)), captures_};
  }

private:
  Value* parameter(const Value* like) {
    const Type& type = like->type;
    return out_.single({.op = Op::parameter},
                       dense({.dtype = type.dtype, .device = type.device, .sizes = type.sizes}));
  }

  bool takes_input(const Value* value) {
    if (auto found = takes_input_.find(value); found != takes_input_.end()) return found->second;
    const Node& node = *value->node;
    return takes_input_[value] =
               node.op == Op::pointwise &&
               std::ranges::any_of(node.operands, [&](Value* v) { return takes_input(v); });
  }

  /// Takes what computing `x` for one score costs from `budget`. False if that does not suffice.
  bool affords(Tensor x, int axes, int& budget) const {
    // What is smaller than the whole may be captured by itself.
    if (!varies_with_both(x) || (!avoids_matrices_ && varying_axes(x) < axes)) return true;
    const Node& node = *opened_further(x).value()->node;
    if (!can_inline(node)) return true;
    budget -= node.op == Op::gather ? kCostOfGather : std::max(info(node.math).cost, 1);
    return budget >= 0 && std::ranges::all_of(elementwise_operands(node), [&](Value* operand) {
             return affords(x.with(operand), axes, budget);
           });
  }

  Value* inside(Tensor x) {
    if (auto found = inside_.find(x.value()); found != inside_.end()) return found->second;
    const bool must = takes_input(x.value());
    const Node& node = *(must ? x : opened_further(x)).value()->node;
    int budget = avoids_matrices_ ? kCostToAvoidMatrix : kCostToRepeat;
    const bool widens =
        is_math(node, Math::convert) && size_of(x.dtype()) >= size_of(node.operands[0]->type.dtype);
    const bool inlines =
        must || widens || is_formula(node) ||
        (can_inline(node) && varies_with_both(x) && affords(x, varying_axes(x), budget));
    if (!inlines) return inside_[x.value()] = capture(x);
    std::vector<Value*> operands;
    if (node.op == Op::gather) operands.push_back(whole(x.with(node.operands[0])));
    for (Value* operand : elementwise_operands(node)) operands.push_back(inside(x.with(operand)));
    return inside_[x.value()] = out_.copy(node, operands)[0];
  }

  Value* capture(Tensor x) {
    const Window window = window_of(x.value());
    const Tensor small = compacted(x);
    if (window.source->type.numel().hint() < small.numel().hint())
      return out_.view(whole(x.with(window.source)), x.sizes(), window.map, window.valid);
    auto runs_along_keys = [](const Type& type) {
      return type.sizes[kQueryAxis] == 1 || type.sizes[kKeyAxis] == 1 ||
             type.strides[kKeyAxis] == 1;
    };
    Shape map = coordinates(x.sizes());
    for (int axis = 0; axis < x.rank(); ++axis) map[axis] = small.size(axis) == 1 ? 0 : map[axis];
    return out_.view(bind(place(x.builder(), small.value(), runs_along_keys, row_major(4))),
                     x.sizes(), map);
  }

  /// A tensor of any sizes, in the region.
  Value* whole(Tensor x) {
    if (is_formula(*x.value()->node)) return out_.copy(*x.value()->node, {})[0];
    return bind(
        place(x.builder(), x.value(), [](const Type&) { return true; }, x.value()->order()));
  }

  Value* bind(Value* placed) {
    Value*& known = parameters_[placed];
    if (known == nullptr) {
      known = parameter(placed);
      captures_.push_back(placed);
    }
    return known;
  }

  bool avoids_matrices_;
  Graph draft_; ///< The region, with its parameters where they were first needed.
  Builder out_{draft_};
  std::vector<Value*> captures_;
  std::unordered_map<const Value*, Value*> inside_, parameters_;
  std::unordered_map<const Value*, bool> takes_input_;
};

} // namespace

Argument ScoreRegion::as_argument(Node& node) const {
  if (!graph) return {};
  Argument::List list{Argument::Region{graph}};
  for (Value* capture : captures) list.push_back(node.refer(capture));
  return list;
}

ScoreRegion outline(const std::vector<Tensor>& inputs, const std::vector<Tensor>& results,
                    bool avoids_matrices) {
  return Outliner(inputs, avoids_matrices).run(results);
}

} // namespace hotpass
