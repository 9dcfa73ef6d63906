#include "ir/builder.h"

#include "ir/scan.h"
#include "support/hash.h"
#include "symbolic/complexity.h"

namespace hotpass {
namespace {

bool is_equal_node(const Node& known, const Node& node, const std::vector<Type>& types) {
  return known.op == node.op && known.math == node.math && known.operands == node.operands &&
         known.name == node.name && known.arguments == node.arguments &&
         std::equal(types.begin(), types.end(), known.results.begin(), known.results.end(),
                    [](const Type& type, const Value& value) { return type == value.type; });
}

/// Whether two of these would be told apart by their memory, if not by their elements. An object
/// may be a tensor too, and no `output` can give it memory of its own.
bool has_identity(const Node& node, const std::vector<Type>& types) {
  return node.op == Op::parameter || node.op == Op::output || !node.is_pure() ||
         (node.op == Op::call && std::ranges::count(types, Type::object, &Type::kind) != 0);
}

/// Whether a view or an index is so long that building on it would cost more than storing it.
bool is_tangled(const Value* value) {
  constexpr int64_t kLongest = 200;
  if (value->node->op != Op::view && value->node->op != Op::index) return false;
  int64_t length = 0;
  for_each_leaf(value->node->arguments, [&](const Argument& argument) {
    length = saturating_add(length, written_length(argument.as<Expr>()));
  });
  return length > kLongest;
}

Type plain(DType dtype, const Shape& sizes, Device device) {
  return {.dtype = dtype, .device = device, .sizes = sizes};
}

/// Refuses a map that does not fit its source, or that has variables other than the coordinates of
/// `sizes` and one for each index. A torch operator with impossible types leads to such a map.
void check_map(const Value* source, const Shape& map, const Shape& sizes,
               const std::vector<Value*>& indices = {}) {
  bool fits = map.size() == source->type.sizes.size() &&
              std::ranges::all_of(indices, [&](Value* v) { return v->type.sizes == sizes; });
  for (Expr e : map) {
    for_each_atom(e, [&](const Atom& atom) {
      fits &= atom.kind != Atom::variable || atom.id < std::ssize(sizes) + std::ssize(indices);
    });
  }
  HOTPASS_CHECK(fits, "[", join(map), "] is not a place in ", source->type);
}

constexpr int64_t kFarthestMove = 64;

/// The strides of `source[map]`, from one move along each axis. An index counts as a move along
/// each axis that it varies with.
std::vector<int64_t> strides_through(const Value* source, const Shape& map, const Shape& sizes,
                                     const std::vector<Value*>& indices = {}) {
  int rank = static_cast<int>(sizes.size());
  auto position = [&](int axis, int64_t move) {
    auto leaf = [&](const Atom& atom) -> int64_t {
      if (atom.kind == Atom::symbol) return atom.hint;
      if (atom.id < rank || axis < 0) return atom.id == axis ? move : 0;
      Value* index = indices[atom.id - rank];
      auto varies = [&](Expr e) { return uses_variable(e, axis); };
      bool moves = index->node->op == Op::view && std::ranges::any_of(window_of(index).map, varies);
      return std::max<int64_t>(index->source_strides[axis], moves ? 1 : 0);
    };
    int64_t sum = 0;
    for (size_t k = 0; k < map.size(); ++k) {
      sum = saturating_add(sum,
                           saturating_multiply(evaluate(map[k], leaf), source->source_strides[k]));
    }
    return sum;
  };
  int64_t origin = position(-1, 0);
  std::vector<int64_t> strides(rank);
  for (int k = 0; k < rank; ++k) {
    strides[k] = std::abs(saturating_add(position(k, 1), -origin));
    if (strides[k] != 0 || std::ranges::none_of(map, [&](Expr e) { return uses_variable(e, k); }))
      continue;
    // A map such as `i / 2`, which repeats each pixel, takes more than one move to get anywhere.
    for (int64_t move = 2; strides[k] == 0 && move <= kFarthestMove && move < sizes[k].hint();
         move *= 2)
      strides[k] = std::abs(saturating_add(position(k, move), -origin));
  }
  return strides;
}

/// Replaces each index that is a formula, and is known to be in range, by that formula.
void inline_formulas(const Shape& sizes, Shape& map, std::vector<Value*>& indices, Shape& extents) {
  Shape replacements = coordinates(sizes);
  size_t kept = 0;
  for (size_t k = 0; k < indices.size(); ++k) {
    if (auto formula = formula_of(indices[k]); formula && proves_within(*formula, extents[k])) {
      replacements.push_back(*formula);
    } else {
      replacements.push_back(Expr::variable(static_cast<int>(sizes.size() + kept), extents[k]));
      indices[kept] = indices[k];
      extents[kept++] = extents[k];
    }
  }
  indices.resize(kept);
  extents.resize(kept);
  Substitution replace(replacements);
  for (Expr& e : map) e = replace(e);
}

} // namespace

std::optional<Scalar> constant_of(const Value* value) {
  if (value->node->op != Op::constant) return std::nullopt;
  const Argument& number = value->node->arguments[0];
  return is_float(value->type.dtype) ? Scalar(number.as<double>()) : Scalar(number.integer());
}

bool is_constant(const Value* value, double number) {
  auto known = constant_of(value);
  return known && equals(*known, number);
}

std::optional<Expr> formula_of(const Value* value) {
  Op op = value->node->op;
  if ((op != Op::index && op != Op::constant) || is_float(value->type.dtype)) return std::nullopt;
  return value->node->arguments[0].as<Expr>();
}

Window window_of(Value* value) {
  const Node& node = *value->node;
  if (node.op != Op::view) return {value, coordinates(value->type.sizes), 1};
  return {node.operands[0], node.arguments[0].shape(), node.arguments[1].as<Expr>()};
}

void Builder::continue_from(const Node& node) {
  origin_ = node.origin;
  marks_ = {.backward = node.marks.backward, .recompute = node.marks.recompute};
}

Node& Builder::add(Node node, std::vector<Type> types) {
  if (!node.origin) node.origin = origin_;
  node.marks.backward |= marks_.backward;
  node.marks.recompute |= marks_.recompute;
  if (has_identity(node, types)) return graph_.append(std::move(node), std::move(types));

  uint64_t key =
      mix(mix(static_cast<int>(node.op), static_cast<int>(node.math)), hash_text(node.name));
  for (const Value* operand : node.operands) key = mix(key, operand->id);
  for (const Argument& argument : node.arguments) key = mix(key, hash(argument));
  for (const Type& type : types) {
    for (Expr size : type.sizes) key = mix(key, size.hash());
    key = mix(key, type.offset.hash());
  }
  for (auto [it, end] = known_.equal_range(key); it != end; ++it) {
    if (is_equal_node(*it->second, node, types)) return *it->second;
  }
  return *known_.emplace(key, &graph_.append(std::move(node), std::move(types)))->second;
}

Value* Builder::single(Node node, Type type, const Value* like) {
  Value* value = add(std::move(node), {std::move(type)}).result();
  if (like != nullptr) value->source_strides = like->source_strides;
  return value;
}

std::vector<Value*> Builder::copy(const Node& model, std::vector<Value*> operands) {
  continue_from(model);
  const auto& arguments = model.arguments;
  auto from = [&](int first) { return std::vector(operands.begin() + first, operands.end()); };
  auto axes = [&] {
    Order result;
    for (Expr axis : arguments[0].shape()) result.push_back(static_cast<int>(axis.hint()));
    return result;
  };
  if (model.op == Op::scan) {
    std::vector<Value*> members = scan_like(*this, model, operands, scan_axis(model));
    members[0]->node->marks.save |= model.marks.save;
    return members;
  }
  auto simplified = [&]() -> Value* {
    switch (model.op) {
    case Op::pointwise: return pointwise(model.math, operands, model.type().dtype);
    case Op::view:
      return view(operands[0], model.type().sizes, arguments[0].shape(), arguments[1].as<Expr>());
    case Op::gather:
      return gather(operands[0], model.type().sizes, arguments[0].shape(), from(1),
                    arguments[1].shape());
    case Op::reduce: return reduce(model.math, operands[0], axes());
    case Op::buffer: return buffer(operands[0], model.type());
    case Op::alias: return alias(operands[0], model.type());
    default: return nullptr;
    }
  };
  if (Value* value = simplified()) {
    value->node->marks.save |= model.marks.save;
    return {value};
  }
  std::vector<Type> types;
  for (const Value& value : model.results) types.push_back(value.type);
  Node& node = add(model.with(std::move(operands)), std::move(types));
  if (node.op == Op::require || node.op == Op::either)
    node.result()->source_strides = node.operands.back()->source_strides;
  std::vector<Value*> results;
  for (Value& value : node.results) results.push_back(&value);
  return results;
}

Value* Builder::constant(Scalar value, DType dtype, const Shape& sizes, Device device) {
  value = convert(value, dtype);
  Node node{.op = Op::constant};
  if (is_float(dtype)) {
    node.arguments.emplace_back(std::get<double>(value));
  } else {
    node.arguments.emplace_back(Expr(std::get<int64_t>(value)));
  }
  return single(std::move(node), plain(dtype, sizes, device));
}

Value* Builder::index(Expr e, DType dtype, const Shape& sizes, Device device) {
  if (auto number = e.constant()) return constant(*number, dtype, sizes, device);
  return single({.op = Op::index, .arguments = {e}}, plain(dtype, sizes, device));
}

Value* Builder::pointwise(Math math, std::vector<Value*> operands, DType dtype) {
  if (math != Math::convert && math != Math::bitcast) {
    dtype = is_comparison(math) ? DType::boolean : operands.back()->type.dtype;
  }
  if (Value* folded = fold_pointwise(math, operands, dtype)) return folded;
  // The operand that is broadcast least has the most to say about the layout.
  auto broadcasts = [](const Value* v) {
    return std::count(v->source_strides.begin(), v->source_strides.end(), 0);
  };
  const Value* like = *std::min_element(operands.begin(), operands.end(), [&](auto* a, auto* b) {
    return broadcasts(a) < broadcasts(b);
  });
  // A sum of gradients follows its newer term. Otherwise one transposed gradient would set the
  // order of rows along a whole residual stream, and no sum there could join its norm's kernel.
  if (math == Math::add && marks_.backward && broadcasts(operands[0]) == broadcasts(operands[1]) &&
      like->type.rank() > 2 && operands[0]->order().back() == operands[1]->order().back())
    like = std::ranges::max(operands, {}, &Value::id);
  return single({.op = Op::pointwise, .math = math, .operands = std::move(operands)},
                plain(dtype, like->type.sizes, like->type.device), like);
}

Value* Builder::view(Value* source, const Shape& sizes, Shape map, Expr valid) {
  check_map(source, map, sizes);
  const Type& type = source->type;
  if (valid == 0 || type.numel() == 0) return constant(int64_t{0}, type.dtype, sizes, type.device);
  if (valid == 1 && sizes == type.sizes && map == coordinates(sizes)) return source;
  if (auto number = constant_of(source); number && (valid == 1 || equals(*number, 0))) {
    return constant(*number, type.dtype, sizes, type.device);
  }
  if (is_tangled(source)) {
    // A plain reordering of axes adds nothing to the tangle, and need not wait for a copy.
    auto is_plain = [](Expr e) { return written_length(e) <= 1; };
    if (!std::all_of(map.begin(), map.end(), is_plain))
      source = buffer(source, dense(type, source->order()));
  }
  if (source->node->op == Op::index) {
    return index(valid * Substitution(map)(*formula_of(source)), type.dtype, sizes, type.device);
  }
  if (source->node->op == Op::view) {
    Window inner = window_of(source);
    Substitution through(map);
    for (Expr& e : inner.map) e = through(e);
    return view(inner.source, sizes, inner.map, valid * through(inner.valid));
  }
  Value* value = single({.op = Op::view, .operands = {source}, .arguments = {map, valid}},
                        plain(type.dtype, sizes, type.device));
  value->source_strides = strides_through(source, map, sizes);
  return value;
}

Value* Builder::gather(Value* source, const Shape& sizes, const Shape& map,
                       const std::vector<Value*>& indices, const Shape& extents) {
  check_map(source, map, sizes, indices);
  auto [kept_map, operands, kept_extents] = std::tuple(map, indices, extents);
  inline_formulas(sizes, kept_map, operands, kept_extents);
  if (operands.empty()) return view(source, sizes, kept_map);
  std::vector<int64_t> strides = strides_through(source, kept_map, sizes, operands);
  operands.insert(operands.begin(), source);
  Value* value =
      single({.op = Op::gather, .operands = operands, .arguments = {kept_map, kept_extents}},
             plain(source->type.dtype, sizes, source->type.device));
  value->source_strides = std::move(strides);
  return value;
}

Value* Builder::scatter(Math math, Value* base, Value* values, const Shape& map,
                        const std::vector<Value*>& indices, const Shape& extents) {
  if (values->type.numel() == 0) return base;
  check_map(base, map, values->type.sizes, indices);
  auto [kept_map, operands, kept_extents] = std::tuple(map, indices, extents);
  inline_formulas(values->type.sizes, kept_map, operands, kept_extents);
  operands.insert(operands.begin(), {base, values});
  return single({.op = Op::scatter,
                 .math = math,
                 .operands = operands,
                 .arguments = {kept_map, kept_extents}},
                dense(plain(base->type.dtype, base->type.sizes, base->type.device), base->order()));
}

Value* Builder::reduce(Math math, Value* source, Order axes) {
  Type type = plain(source->type.dtype, source->type.sizes, source->type.device);
  std::erase_if(axes, [&](int axis) { return type.sizes[axis] == 1; });
  if (axes.empty()) return source;
  std::sort(axes.begin(), axes.end());
  for (int axis : axes) type.sizes[axis] = 1;
  if (source->type.numel() == 0) {
    return constant(identity(math, type.dtype), type.dtype, type.sizes, type.device);
  }
  Value* value = single({.op = Op::reduce,
                         .math = math,
                         .operands = {source},
                         .arguments = {Shape(axes.begin(), axes.end())}},
                        type, source);
  for (int axis : axes) value->source_strides[axis] = 0;
  return value;
}

Value* Builder::scan(Math math, Value* source, int axis) {
  Type type = plain(source->type.dtype, source->type.sizes, source->type.device);
  if (type.sizes[axis] == 1 || type.numel() == 0) return source;
  auto formula = formula_of(source);
  if (math == Math::add && type.dtype == DType::i64 && formula && !uses_variable(*formula, axis)) {
    return index(*formula * (coordinates(type.sizes)[axis] + 1), type.dtype, type.sizes,
                 type.device);
  }
  return single({.op = Op::scan, .math = math, .operands = {source}, .arguments = {Shape{axis}}},
                type, source);
}

Value* Builder::buffer(Value* source, Type type) {
  type.offset = 0;
  if (has_layout(source->node->op) && same_layout(source->type, type)) return alias(source, type);
  return single({.op = Op::buffer, .operands = {source}}, std::move(type));
}

Value* Builder::alias(Value* source, Type type) {
  if (source->node->op == Op::alias) {
    type.offset = type.offset + source->type.offset;
    source = source->node->operands[0];
  }
  const Type& whole = source->type;
  if (type.offset == 0 && type.kind == whole.kind && type.sizes == whole.sizes &&
      type.strides == whole.strides) {
    return source;
  }
  return single({.op = Op::alias, .operands = {source}}, std::move(type));
}

} // namespace hotpass
